"""Which of a checkpoint's files are fetched, and whether its weights were those that the model needs."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import nn
from transformers import modeling_utils

from distcap.errors import DistcapError
from distcap.job.quantities import first_few
from distcap.model.sites.finders.block_flow import PROJECTIONS
from distcap.model.sites.points import is_within_any

_log = logging.getLogger(__name__)

_ONLY_FOR_TRAINING = "masked_spec_embed"
"""What speech encoders put in place of masked frames. Fine-tuned checkpoints leave it out."""


@contextmanager
def _wrapping(name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, calls of a function in transformers' loader go to `wrapper`, which gets it first.

    These are no public interface. A version that lacks one loads the checkpoint in its own, costlier way.
    """
    plain = getattr(modeling_utils, name, None)
    if plain is None:
        yield
        return
    setattr(modeling_utils, name, partial(wrapper, plain))
    try:
        yield
    finally:
        setattr(modeling_utils, name, plain)


def skipping_files(unneeded: Sequence[str]) -> AbstractContextManager[None]:
    """Meanwhile, transformers neither downloads nor opens a file that holds only these modules' weights.

    It has no setting for that, so it is handed an index without those files.
    """

    def fetch_needed(fetch_all: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            name, index_file = args
            index = json.loads(Path(index_file).read_bytes())
            files = index["weight_map"]
        except (ValueError, TypeError, KeyError, OSError):  # It is called in a way that we do not know.
            _log.warning("This version of transformers fetches all of a checkpoint's files, needed or not.")
            return fetch_all(*args, **options)
        needed = {file for key, file in files.items() if not is_within_any(key, unneeded)}
        index["weight_map"] = {key: file for key, file in files.items() if file in needed}
        with tempfile.TemporaryDirectory() as folder:
            shorter = Path(folder, Path(index_file).name)
            shorter.write_text(json.dumps(index))
            return fetch_all(name, str(shorter), **options)

    return _wrapping("get_checkpoint_shard_files", fetch_needed)


class _PartlyMapped:
    """A safetensors file, opened both ways."""

    def __init__(self, mapped: Any, read: Any, mapped_keys: tuple[str, ...]) -> None:
        self._mapped, self._read, self._mapped_keys = mapped, read, mapped_keys

    def get_slice(self, key: str) -> Any:
        return (self._mapped if f".{key}".endswith(self._mapped_keys) else self._read).get_slice(key)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._read, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._mapped.__exit__(*error)
        self._read.__exit__(*error)


def reading_unmapped(meta_model: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile, weights are read and not mapped, for a job that will convert or pack them.

    A file stays mapped as long as any of its tensors lives, so its pages would be held beside the copies.
    Embeddings stay mapped: they are never packed, and reading a tensor holds it twice for a moment.
    """
    tables = (path for path, module in meta_model.named_modules() if isinstance(module, nn.Embedding))
    keys = tuple(f".{path.rpartition('.')[2]}.weight" for path in tables)

    def open_unmapped(open_file: Callable[..., Any], *args: Any, **options: Any) -> Any:
        mapped = open_file(*args, **options)
        if options.get("backend") != "mmap":
            return mapped
        return _PartlyMapped(mapped, open_file(*args, **options | {"backend": "pread"}), keys)

    return _wrapping("safe_open", open_unmapped)


def refuse_misfit(name: str, model: nn.Module, report: Mapping[str, Any]) -> None:
    """`report` is from `from_pretrained`, which only warns of either case and goes on."""
    missing = (key for key in report["missing_keys"] if not key.endswith(_ONLY_FOR_TRAINING))
    if absent := sorted({*missing, *(key for key, *_ in report["mismatched_keys"])}):
        raise DistcapError(
            f"model.name: {name} has no weights for {first_few(absent, 3)}, and they would be random. "
            "Check the checkpoint and model.kwargs, or hook an earlier module."
        )
    # Such as a scale or a bias. Other spare weights are harmless: heads, and buffers of old versions.
    projections = {path for path, module in model.named_modules() if isinstance(module, PROJECTIONS)}
    ignored = sorted(key for key in report["unexpected_keys"] if key.rpartition(".")[0] in projections)
    if ignored and getattr(model, "hf_quantizer", None) is None:
        raise DistcapError(
            f"model.name: transformers would ignore {first_few(ignored, 3)} of {name}, and give wrong rows. "
            "If it is quantised, transformers does not know the method: use an unquantised checkpoint. "
            "Otherwise check its config.json and model.kwargs."
        )
