"""What a checkpoint's generation_config.json says, which the plan records so that every rank obeys it."""

import json
import logging
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import Decoding, Pinned
from distcap.job.schema import Job
from distcap.model.loading.pinning import AbsentFileError, fetch
from distcap.model.loading.traced_model import model_keys

_log = logging.getLogger(__name__)

_FILE = "generation_config.json"
_NOT_APPLIED = (
    *("no_repeat_ngram_size", "bad_words_ids", "min_length", "min_new_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "stop_strings"),
    "exponential_decay_length_penalty",
)
_NOT_APPLIED_UNLESS_ONE = ("num_beams", "guidance_scale")


def pin_decoding(job: Job, pinned: Pinned, module: nn.Module) -> Decoding:
    try:
        settings = _from_file(job, pinned)
        if settings is None:  # transformers then makes them of the model's configuration.
            settings = vars(module.generation_config) if hasattr(module, "generation_config") else {}
        ends = settings.get("eos_token_id")
        decoding = Decoding(
            end_ids=[ends] if isinstance(ends, int) else ends or [],
            repetition_penalty=settings.get("repetition_penalty") or 1,
            suppressed_ids=settings.get("suppress_tokens") or [],
        )
    except (ValueError, TypeError, ValidationError):
        problem = f"the {_FILE} of {pinned.name} is damaged"
        raise DistcapError(problem, key="generation", remedy="Mend it, or remove it.") from None
    ignored = [name for name in _NOT_APPLIED if settings.get(name)]
    ignored += [name for name in _NOT_APPLIED_UNLESS_ONE if settings.get(name) not in (None, 1)]
    if ignored:
        _log.warning(
            "generation: the %s of %s sets %s, which distcap does not apply, so responses can differ from "
            "those of transformers' generate.",
            *(_FILE, pinned.name, ", ".join(ignored)),
        )
    return decoding


def _from_file(job: Job, pinned: Pinned) -> dict[str, Any] | None:
    keys = model_keys(job)
    if keys.loader is not None:
        return None
    options = keys.hub_options
    file = Path(pinned.name, options.get("subfolder", ""), _FILE)
    if pinned.revision is not None:
        try:
            file = fetch("model.name", pinned.name, pinned.revision, _FILE, options, job.run.retry_seconds)
        except AbsentFileError:
            return None
    return dict(json.loads(file.read_bytes())) if file.is_file() else None
