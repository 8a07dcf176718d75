"""Reads from a Hub dataset's card which files a configuration and a split consist of."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from distcap.errors import DistcapError, suggestion
from distcap.job.data_keys import DataKeys

_SHOWN = 12


def card_patterns(readme: str, data: DataKeys, repository: str) -> tuple[str, list[str] | None]:
    """The configuration's folder, and the split's globs within it; None leaves it to the files' names."""
    config = _config(_configs(readme, repository), data.config, repository)
    folder, files = str(config.get("data_dir") or "").strip("/"), config.get("data_files")
    if not files:
        return folder, None
    if isinstance(files, Mapping):
        splits = dict(files)
    else:
        entries = files if isinstance(files, list) else [files]
        named = [entry for entry in entries if isinstance(entry, Mapping)]
        splits = {entry.get("split"): entry.get("path") for entry in named} or {"train": entries}
    if data.split not in splits:
        raise _unknown("split", data.split, list(map(str, splits)), repository)
    paths = splits[data.split]
    return folder, list(map(str, paths if isinstance(paths, list) else [paths]))


def _configs(readme: str, repository: str) -> dict[str, dict[str, Any]]:
    front = re.match(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", readme.removeprefix("\ufeff"), re.S)
    try:
        card = yaml.load(front[1], getattr(yaml, "CBaseLoader", yaml.BaseLoader)) if front else None
    except yaml.YAMLError:
        raise DistcapError(
            f"the card of {repository} is not valid YAML. Name its files in data.files."
        ) from None
    configs = card.get("configs") if isinstance(card, dict) else None
    return {str(config.get("config_name")): config for config in configs or () if isinstance(config, dict)}


def _config(configs: dict[str, dict[str, Any]], name: str | None, repository: str) -> dict[str, Any]:
    if not configs and name in (None, "default"):
        return {}
    if not configs:
        raise DistcapError(
            f"data.config: {repository} declares no configurations. Name its files instead, "
            f"as in data.files='{name}/*'."
        )
    if name is None:
        defaults = [key for key, config in configs.items() if str(config.get("default")).lower() == "true"]
        name = defaults[0] if defaults else next(iter(configs)) if len(configs) == 1 else "default"
        if name not in configs:
            raise DistcapError(
                f"data.config is missing. {repository} has {_some(list(configs))}; choose one."
            )
    if name not in configs:
        raise _unknown("config", name, list(configs), repository)
    return configs[name]


def _some(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


def _unknown(key: str, name: str, known: list[str], repository: str) -> DistcapError:
    return DistcapError(
        f"data.{key}: {repository} has no {key} {name!r}.{suggestion(name, known)} It has {_some(known)}."
    )
