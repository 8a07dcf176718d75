"""Turns the flags of existing capture scripts into job keys."""

from collections.abc import Mapping
from typing import Any

from distcap.job.overrides import overridden, set_key

FLAG_KEYS = {
    "model_name": "model.name",
    "dataset": "data.source",
    "dataset_config": "data.config",
    "output_dir": "output",
    "max_samples": "data.max_docs",
    "seed": "seed",
    "device": "run.device",
}


def with_flags(settings: dict[str, Any], flags: Mapping[str, str], overrides: list[str]) -> dict[str, Any]:
    """Flags beat the job file, overrides beat both, and the scripts' defaults fill what is left."""
    for flag, value in flags.items():
        set_key(settings, FLAG_KEYS[flag], value)
    settings = overridden(settings, overrides)
    if "model_name" not in flags:
        return settings
    _default(settings, "data.source", "allenai/c4")
    if settings["data"]["source"] == "allenai/c4" and not settings["data"].get("files"):
        _default(settings, "data.config", "en")
    if not settings["data"].get("max_tokens"):
        _default(settings, "data.max_docs", 100_000)
    _default(settings, "tokens.mode", "truncate")
    _default(settings, "capture.hooks", ["mlp_in.*", "mlp_gate.*"])
    return settings


def _default(settings: dict[str, Any], path: str, value: object) -> None:
    section, key = path.split(".")
    if not isinstance(settings.get(section), dict) or key not in settings[section]:
        set_key(settings, path, value)
