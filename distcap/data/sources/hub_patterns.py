"""Chooses a Hub dataset's files by the rules of `datasets`, from globs or a configuration and a split.

The library is given a listing that is ours: its own takes a failed request for a folder that does not exist.
"""

import glob
import logging
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

import fsspec
import yaml
from datasets import DownloadConfig
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.load import infer_module_for_data_files_list

from distcap.data.sources.names import extension, readable, takes_any_file, warn_of_left_out
from distcap.errors import DistcapError, suggestion
from distcap.job.keys.data import DataKeys
from distcap.job.quantities import first_few

Config = dict[str, Any]
Matching = Callable[[str], Mapping[str, int]]
"""The sizes, by path, of the repository's files that match a glob."""

_log = logging.getLogger(__name__)

_SHOWN = 12
_PROTOCOL = "distcap-listing"
_ROOT = f"{_PROTOCOL}://"
_ELSEWHERE = re.compile("://|::")  # The library would follow such a pattern out of the repository.
_FOLLOWED_KEYS = {"config_name", "data_dir", "data_files", "default", "description", "features", "version"}


class _Listing(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """A repository's listing, as the filesystem that `datasets` globs."""

    protocol = _PROTOCOL
    cachable = False

    def __init__(self, matching: Matching) -> None:
        super().__init__()
        self._matching = matching

    def glob(self, path: str, **options: Any) -> dict[str, dict[str, str]]:
        return {name: {"type": "file"} for name in self._matching(posixpath.normpath(path).lstrip("/"))}


fsspec.register_implementation(_PROTOCOL, _Listing, clobber=True)


def card_configs(readme: str, standalone: str, repository: str) -> dict[str, Config]:
    """`standalone` is the YAML file that may stand beside the README, and overrides its front matter."""
    front = re.match(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", readme.removeprefix("\ufeff"), re.S)
    card: dict[str, Any] = {}
    for text in (front[1] if front else "", standalone):
        try:
            # This loader leaves every value text, so a configuration named `no` is Norwegian.
            part = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        except yaml.YAMLError:
            raise _bad_card(repository) from None
        card |= part if isinstance(part, dict) else {}
    configs = card.get("configs") or ()
    return {str(config.get("config_name")): config for config in configs if isinstance(config, dict)}


def named_paths(patterns: list[str], matching: Matching, repository: str) -> list[str]:
    """A pattern that names a folder stands for all that is below it."""
    paths: set[str] = set()
    for pattern in patterns:
        found = _resolved(pattern, matching) or _resolved(posixpath.join(pattern, "**"), matching)
        if not found:
            raise DistcapError(
                f"data.files: no file of {repository} matches {pattern!r}. Check its files on the Hub."
            )
        paths.update(found)
    return sorted(paths)


def split_paths(configs: dict[str, Config], matching: Matching, data: DataKeys, repository: str) -> list[str]:
    config = _config(configs, data.config, repository)
    if unread := sorted(config.keys() - _FOLLOWED_KEYS):
        _log.warning("%s: its card sets %s, which distcap does not follow.", repository, ", ".join(unread))
    folder = str(config.get("data_dir") or "")
    try:
        splits = _splits(config.get("data_files"), folder, matching, data)
    except (ValueError, TypeError):
        raise _bad_card(repository) from None
    if data.split not in splits:
        raise _unknown("split", data.split, list(splits), repository)
    paths: set[str] = set()
    for pattern in map(str, splits[data.split]):
        found = _resolved(f"{folder}/{pattern}", matching)
        if not found and (not glob.has_magic(pattern) or _ELSEWHERE.search(pattern)):
            raise DistcapError(
                f"data.config: the card of {repository} names {pattern!r}, which is not among its files. "
                "Name the files in data.files."
            )
        paths.update(found)
    candidates, chosen = readable(sorted(paths), data, repository)
    chosen = chosen if takes_any_file(data) else _of_the_usual_format(chosen)
    warn_of_left_out(candidates, chosen, repository)
    return chosen


def _splits(declared: Any, folder: str, matching: Matching, data: DataKeys) -> dict[str, list[str]]:
    """Each split's globs: the card's, or else those that the files' names suggest."""
    everything = {"train": ["**"]}
    if declared:
        return dict(sanitize_patterns(declared))
    if _ELSEWHERE.search(folder):
        raise ValueError(folder)
    if takes_any_file(data) and data.split == "train":
        return everything  # Among code or checkpoints, `test` and `train` in a name mean something else.
    try:
        return dict(get_data_patterns(f"{_ROOT}/{folder}", _options(matching)))
    except FileNotFoundError:
        return everything


def _options(matching: Matching) -> DownloadConfig:
    return DownloadConfig(storage_options={_PROTOCOL: {"matching": matching}})


def _resolved(pattern: str, matching: Matching) -> list[str]:
    """Without hidden files and the repository's metadata files, unless the pattern spells them out."""
    if _ELSEWHERE.search(pattern):
        return []
    try:
        urls = resolve_pattern(f"{_ROOT}/{pattern}", "", download_config=_options(matching))
    except FileNotFoundError:
        return []
    return [url.removeprefix(_ROOT) for url in urls]


def _of_the_usual_format(paths: list[str]) -> list[str]:
    """A repository may hold its data twice, as JSON and as Parquet, or a table of statistics beside it."""
    # The library takes every dotted part of a name for an extension, and would open `a.zip.txt`.
    names = {path: f"{posixpath.basename(path).partition('.')[0]}.{extension(path)}" for path in paths}
    usual, _ = infer_module_for_data_files_list(list(names.values()))
    return [path for path, name in names.items() if infer_module_for_data_files_list([name])[0] == usual]


def _config(configs: dict[str, Config], name: str | None, repository: str) -> Config:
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
                f"data.config is missing. {repository} has {first_few(configs, _SHOWN)}; choose one."
            )
    if name not in configs:
        raise _unknown("config", name, list(configs), repository)
    return configs[name]


def _bad_card(repository: str) -> DistcapError:
    return DistcapError(
        f"data.source: the card or the file names of {repository} do not declare its splits in a valid way. "
        "Name its files in data.files."
    )


def _unknown(key: str, name: str, known: list[str], repository: str) -> DistcapError:
    return DistcapError(
        f"data.{key}: {repository} has no {key} {name!r}.{suggestion(name, known)} "
        f"It has {first_few(known, _SHOWN)}. Choose one, or name files in data.files."
    )
