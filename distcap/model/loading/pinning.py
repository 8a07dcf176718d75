"""Pins a Hub repository to a commit and a folder to its files, and notices when those have changed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import errors, hf_hub_download

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import Pinned
from distcap.storage.hub_cache import commit_of
from distcap.storage.retry import causes, describe, is_transient, retrying

_DECISIVE = ("config.json", "adapter_config.json", "*.index.json", "*.safetensors", "*_model*.bin", "*.py")
_SAMPLES, _SAMPLE_BYTES = 1024, 2**16


class AbsentFileError(DistcapError):
    """The Hub, or without a network its cache, does not have the file."""

    def __init__(self, message: str, *, answered: bool) -> None:
        super().__init__(message)
        self.answered = answered
        """The repository is there."""


def hub_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `model.kwargs` that say where files come from."""
    return {
        key: kwargs[key] for key in ("token", "cache_dir", "subfolder", "local_files_only") if key in kwargs
    }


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
        return (
            f"{name} is neither a folder nor in the Hub's cache, and the Hub was not reached "
            f"({describe(error)}). Run `hf download {name}` where there is a network."
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{name} has no {file} on the Hub. Check the name.{_wrong_kind(file)}"
    return (
        f"{name} is neither a folder nor a repository that the Hub shows you. Check the name; "
        "for a private one, run `hf auth login` or set HF_TOKEN."
    )


def refuse_changes(key: str, pinned: Pinned, options: Mapping[str, Any]) -> None:
    if pinned.revision is not None:
        return
    now = _digests(Path(pinned.name), options)
    changed = sorted(file for file in pinned.files | now if pinned.files.get(file) != now.get(file))
    if changed:
        raise DistcapError(
            f"{key}: {pinned.name} has changed since the job was planned ({', '.join(changed[:5])}). "
            "Restore its files, or choose a new output."
        )


def _digests(folder: Path, options: Mapping[str, Any]) -> dict[str, str]:
    folder /= options.get("subfolder", "")
    has_own_code = b'"auto_map"' in _read(folder / "config.json")
    patterns = _DECISIVE if has_own_code else _DECISIVE[:-1]
    return {file.name: file_digest(file) for pattern in patterns for file in sorted(folder.glob(pattern))}


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def file_digest(file: Path) -> str:
    """Of the content, since times change in a copy. Every rank does this, so a large file is only sampled."""
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        digest = xxhash.xxh3_128(str(size).encode())
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            stream.seek(start)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()
