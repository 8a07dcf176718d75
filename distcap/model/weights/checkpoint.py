"""Which of a checkpoint's files are fetched, and whether its weights were those that the model needs."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn
from transformers import modeling_utils

from distcap.errors import DistcapError
from distcap.job.quantities import first_few
from distcap.model.sites.block_flow import PROJECTIONS
from distcap.model.sites.points import is_within_any


@contextmanager
def skipping_files(unneeded: Sequence[str]) -> Iterator[None]:
    """Meanwhile, transformers neither downloads nor opens a file that holds only these modules' weights.

    It has no setting for that, so it is handed an index without those files.
    """
    module: Any = modeling_utils
    fetch_all = module.get_checkpoint_shard_files

    def fetch_needed(name: str, index_file: str, **options: Any) -> Any:
        index = json.loads(Path(index_file).read_bytes())
        files = index["weight_map"]
        needed = {file for key, file in files.items() if not is_within_any(key, unneeded)}
        index["weight_map"] = {key: file for key, file in files.items() if file in needed}
        with tempfile.TemporaryDirectory() as folder:
            shorter = Path(folder, Path(index_file).name)
            shorter.write_text(json.dumps(index))
            return fetch_all(name, str(shorter), **options)

    module.get_checkpoint_shard_files = fetch_needed
    try:
        yield
    finally:
        module.get_checkpoint_shard_files = fetch_all


def refuse_misfit(name: str, model: nn.Module, report: Mapping[str, Any]) -> None:
    """`report` is from `from_pretrained`, which only warns of either case and goes on."""
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise DistcapError(
            f"model.name: {name} has no weights for {first_few(absent, 3)}, and they would be random. "
            "Check the checkpoint and model.kwargs, or hook an earlier module."
        )
    ignored = sorted(key for key in report["unexpected_keys"] if _is_of_projection(key, model))
    if ignored and getattr(model, "hf_quantizer", None) is None:
        raise DistcapError(
            f"model.name: transformers would ignore {first_few(ignored, 3)} of {name}, and give wrong rows. "
            "If it is quantised, transformers does not know the method: use an unquantised checkpoint. "
            "Otherwise check its config.json and model.kwargs."
        )


def _is_of_projection(key: str, model: nn.Module) -> bool:
    """Such as a scale or a bias. Other spare weights are harmless: heads, and buffers of old versions."""
    with suppress(AttributeError):
        return isinstance(model.get_submodule(key.rpartition(".")[0]), PROJECTIONS)
    return False
