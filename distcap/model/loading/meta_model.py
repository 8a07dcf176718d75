"""Builds a transformers model without its weights, and reads its limits."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors, get_safetensors_metadata
from safetensors import safe_open
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto
from transformers.quantizers.auto import AutoQuantizationConfig
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import ComputeDtype, Pinned
from distcap.job.keys.model import ModelKeys
from distcap.job.secrets import one_line

DTYPES: dict[ComputeDtype, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
_SAFETENSORS_DTYPES: dict[str, ComputeDtype] = {"F16": "float16", "BF16": "bfloat16"}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """It would report every weight that is left out on purpose. We check for missing ones ourselves."""
    level, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity(max(level, logging.ERROR))
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
        if bars:
            transformers_logging.enable_progress_bar()


def build_meta_model(keys: ModelKeys, pinned: Pinned) -> Any:
    """In float32 on the meta device, with the plain attention and experts that a trace can look into."""
    try:
        with quiet_transformers():
            config = transformers.AutoConfig.from_pretrained(
                pinned.name, revision=pinned.revision, trust_remote_code=keys.trust_remote_code, **keys.kwargs
            )
            checkpoint_dtype = config.dtype or config.get_text_config().dtype
            with torch.device("meta"):
                meta_model = _builder(config, keys, pinned)(
                    config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
                )
    except Exception as error:
        if "trust_remote_code" in str(error) and not keys.trust_remote_code:
            raise DistcapError(
                f"model.name: {pinned.name} needs code from its own repository. Read that code, and if you "
                "trust it, set model.trust_remote_code=true."
            ) from None
        raise DistcapError(
            f"model.name: transformers cannot build {pinned.name} ({one_line(error)})."
        ) from error
    meta_model.checkpoint_dtype = checkpoint_dtype
    if "quantization_config" in keys.kwargs:
        meta_model.config.quantization_config = keys.kwargs["quantization_config"]
    return meta_model.eval()


def loading_kwargs(keys: ModelKeys) -> dict[str, Any]:
    """A job file gives a quantiser's settings as a mapping, which a quantised checkpoint does not take."""
    if not isinstance(settings := keys.kwargs.get("quantization_config"), dict):
        return dict(keys.kwargs)
    return {**keys.kwargs, "quantization_config": AutoQuantizationConfig.from_dict(settings)}


def _builder(config: Any, keys: ModelKeys, pinned: Pinned) -> Any:
    own = getattr(config, "auto_map", {}) if keys.trust_remote_code else {}
    if reference := own.get("AutoModelForCausalLM") or own.get("AutoModel"):
        # The auto classes would take the code from the main branch, not from the pinned commit.
        kind: Any = get_class_from_dynamic_module(
            reference, pinned.name, revision=pinned.revision, **keys.hub_options
        )
        return kind._from_config
    return partial(_auto_class(config).from_config, trust_remote_code=False)


def _auto_class(config: Any) -> Any:
    """A language model with its head; otherwise an encoder alone."""
    kind = config.model_type
    if getattr(config, "is_encoder_decoder", False) or kind in ("t5", "mt5", "umt5"):
        if kind in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
            return transformers.AutoModelForTextEncoding
        return transformers.AutoModel
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        return transformers.AutoModel
    if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    if kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModel


def dtype_name(dtype: object) -> ComputeDtype:
    return next((name for name, known in DTYPES.items() if known == dtype), "float32")


def checkpoint_dtype(meta_model: Any, keys: ModelKeys, pinned: Pinned) -> ComputeDtype:
    """What the configuration says, or else what the weights' header does."""
    if meta_model.checkpoint_dtype is not None:
        return dtype_name(meta_model.checkpoint_dtype)
    counts = _tensor_dtypes(pinned, keys.hub_options)
    commonest = next((dtype for dtype, _ in counts.most_common() if "F" in dtype), "F32")
    return _SAFETENSORS_DTYPES.get(commonest, "float32")


def _tensor_dtypes(pinned: Pinned, options: dict[str, Any]) -> Counter[str]:
    if pinned.revision is None:
        files = sorted(Path(pinned.name, options.get("subfolder", "")).glob("*.safetensors"))
    else:
        local = options | {"local_files_only": True, "_raise_exceptions_for_missing_entries": False}
        local["_raise_exceptions_for_connection_errors"] = False
        cached = cached_file(pinned.name, "model.safetensors", revision=pinned.revision, **local)
        if cached is None:
            return _hub_tensor_dtypes(pinned, options)
        files = [Path(cached)]
    counts: Counter[str] = Counter()
    for file in files:
        with safe_open(file, "pt") as tensors:
            counts.update(tensors.get_slice(name).get_dtype() for name in tensors.keys())  # noqa: SIM118
    return counts


def _hub_tensor_dtypes(pinned: Pinned, options: dict[str, Any]) -> Counter[str]:
    try:
        metadata = get_safetensors_metadata(pinned.name, revision=pinned.revision, token=options.get("token"))
    except errors.NotASafetensorsRepoError:
        return Counter()
    except (OSError, errors.HfHubHTTPError) as error:
        raise DistcapError(
            f"model.dtype: {pinned.name} does not state its dtype, and the Hub did not tell "
            f"({one_line(error)}). Set model.dtype."
        ) from None
    return Counter(t.dtype for file in metadata.files_metadata.values() for t in file.tensors.values())


def text_config(model: nn.Module) -> Any:
    config = getattr(model, "config", None)
    return config.get_text_config() if isinstance(config, transformers.PreTrainedConfig) else None


def configs_of(model: nn.Module) -> list[transformers.PreTrainedConfig]:
    """Those of all its parts, each once."""
    found = (getattr(module, "config", None) for module in model.modules())
    return list(
        {id(each): each for each in found if isinstance(each, transformers.PreTrainedConfig)}.values()
    )


def context_of(model: nn.Module) -> int | None:
    for path, module in model.named_modules():
        # RoBERTa counts its positions from after the padding id.
        if path.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx:
            return module.num_embeddings - module.padding_idx - 1
    config = text_config(model)
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "n_positions", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def rotary_switch_of(model: nn.Module) -> int:
    """LongRoPE rotates a whole batch differently once its longest sequence is longer than this. Else 0."""
    rotary = getattr(text_config(model), "rope_parameters", None) or {}
    return int(rotary["original_max_position_embeddings"]) if rotary.get("rope_type") == "longrope" else 0


def blocks_of(model: nn.Module) -> int | None:
    count = getattr(text_config(model), "num_hidden_layers", None)
    return count if isinstance(count, int) else None


def vocab_size_of(model: nn.Module) -> int | None:
    size = getattr(text_config(model), "vocab_size", None)
    return size if isinstance(size, int) else None
