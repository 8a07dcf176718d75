"""Applies `key.path=value` overrides to a job's settings."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from distcap.errors import DistcapError
from distcap.job.secrets import without_secrets
from distcap.job.yaml_text import parse_yaml, scalar

_OVERRIDE = re.compile(r"(\w+(?:\.[^.=]+)*)=(.*)", re.DOTALL)


def is_override(argument: str) -> bool:
    return _OVERRIDE.fullmatch(argument) is not None


def overridden(settings: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    result = copy.deepcopy(dict(settings))
    for override in overrides:
        match = _OVERRIDE.fullmatch(override)
        if match is None:
            raise DistcapError(
                f"{override!r} is not an override", remedy="Write key.path=value, as in seed=1."
            )
        path, text = match.groups()
        # Globs, URLs and a lone space are not valid YAML scalars, so only lists, maps and quotes are parsed.
        value = parse_yaml(text, path) if text.startswith(("[", "{", '"', "'")) else scalar(text)
        set_key(result, path, value)
    return result


def may_hold_secrets(override: str) -> bool:
    """Whether it sets storage options, or passes a credential on to a model or a loader."""
    settings = overridden({}, [override])
    run = settings.get("run")
    if isinstance(run, dict) and run.keys() & {"source_options", "output_options"}:
        return True
    return bool(settings.keys() & {"model", "tokens"}) and without_secrets(settings) != settings


def set_key(settings: dict[str, Any], path: str, value: object) -> None:
    *parents, last = path.split(".")
    for parent in parents:
        if settings.get(parent) is None:
            settings[parent] = {}
        settings = settings[parent]
        if not isinstance(settings, dict):
            raise DistcapError(
                f"{parent!r} holds no keys", key=path, remedy=f"Override it whole, as in {parent}=VALUE."
            )
    settings[last] = value
