"""Pins a Hub repository to a commit and a folder to its files, and notices when those have changed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import Pinned
from distcap.model.loading.digests import file_digest, of_weights
from distcap.storage.hub_cache import commit_of, may_be_a_path
from distcap.storage.retry import causes, describe, is_transient, retrying


class AbsentFileError(DistcapError):
    """The Hub, or without a network its cache, does not have the file."""

    def __init__(self, message: str, *, answered: bool) -> None:
        super().__init__(message)
        self.answered = answered
        """The repository is there."""


def pin(
    key: str, name: str, revision: str | None, config: str, options: Mapping[str, Any], seconds: float
) -> Pinned:
    """`config` is the file that makes it a model or an adapter."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise DistcapError(f"model.revision: {name} is a folder, which has no revisions. Leave it out.")
        if not (path / options.get("subfolder", "") / config).is_file():
            raise DistcapError(f"{key}: {name} holds no {config}.{_wrong_kind(config)}")
        return Pinned(name=str(path.resolve()), revision=None, files=_digests(path, options))
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise DistcapError(f"{key}: {name} is not a folder. Give a Hub id, or a folder that holds {config}.")
    return Pinned(name=name, revision=commit_of(fetch(key, name, revision, config, options, seconds)))


def _wrong_kind(config: str) -> str:
    if config == "config.json":
        return " It should be what save_pretrained writes. An adapter goes in model.adapter, beside its base."
    return " It should be what PEFT's save_pretrained writes."


def fetch(
    key: str, name: str, revision: str | None, file: str, options: Mapping[str, Any], seconds: float
) -> Path:
    try:
        request = lambda: hf_hub_download(name, file, revision=revision, **options)  # noqa: E731
        return Path(retrying(f"fetching {name} from the Hub", request, seconds))
    except errors.GatedRepoError:
        problem = (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login` "
            "or set HF_TOKEN."
        )
    except errors.RevisionNotFoundError:
        key, problem = (
            f"{key.rpartition('.')[0]}.revision",
            f"{name} has no branch, tag or commit {revision!r}.",
        )
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        if is_transient(error):
            raise
        answered = isinstance(error, errors.RemoteEntryNotFoundError)
        raise AbsentFileError(f"{key}: {_absence(name, file, error)}", answered=answered) from None
    raise DistcapError(f"{key}: {problem}")


def _absence(name: str, file: str, error: Exception) -> str:
    answered = any(isinstance(cause, errors.HfHubHTTPError) for cause in causes(error))
    if isinstance(error, errors.LocalEntryNotFoundError) and not answered:
        if os.path.isdir(os.path.dirname(name)):
            return f"there is no folder {os.path.abspath(name)}. Check the path."
        return (
            f"{name} is neither a folder nor in the Hub's cache, and the Hub was not reached "
            f"({describe(error)}). Run `hf download {name}` where there is a network."
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{name} has no {file} on the Hub. Check the name.{_wrong_kind(file)}"
    if may_be_a_path(name):
        return f"there is no folder {os.path.abspath(name)}, and the Hub has no {name}. Check the path."
    return (
        f"there is no folder {os.path.abspath(name)}, and no repository {name} that the Hub shows you. "
        "Check the name; for a private repository, run `hf auth login` or set HF_TOKEN."
    )


def pinned_files(pinned: Pinned, seconds: float, key: str) -> list[Path]:
    """Of an SAE or a vector, in the plan's order. A local one that has changed is refused."""
    if pinned.revision is not None:
        return [fetch(key, pinned.name, pinned.revision, file, {}, seconds) for file in pinned.files]
    files = [Path(pinned.name, file) for file in pinned.files]
    for file in files:
        if not file.is_file() or file_digest(file) != pinned.files[file.name]:
            raise DistcapError(
                f"{key}: {file} has changed since the job was planned. Restore it, or choose a new output."
            )
    return files


def refuse_changes(key: str, pinned: Pinned, options: Mapping[str, Any]) -> None:
    if pinned.revision is not None:
        return
    if not os.path.isdir(pinned.name):
        raise DistcapError(
            f"the folder {pinned.name}, which the job was planned with, is gone",
            key=key,
            remedy="Put it back, or run the job from the folder that its paths are relative to.",
        )
    now = _digests(Path(pinned.name), options)
    changed = sorted(file for file in pinned.files | now if pinned.files.get(file) != now.get(file))
    if changed:
        raise DistcapError(
            f"{key}: {pinned.name} has changed since the job was planned ({', '.join(changed[:5])}). "
            "Restore its files, or choose a new output."
        )


def _digests(folder: Path, options: Mapping[str, Any]) -> dict[str, str]:
    return of_weights(folder / options.get("subfolder", ""))
