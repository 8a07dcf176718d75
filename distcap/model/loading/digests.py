"""Digests of the local files that decide a model or a tokenizer. It imports neither torch nor the Hub."""

import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

_WEIGHTS = ("config.json", "adapter_config.json", "*.index.json", "*.safetensors", "*_model*.bin")
_TOKENIZER = ("tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json", "chat_template.*")
_SAMPLES, _SAMPLE_BYTES = 1024, 2**16


def of_weights(folder: Path) -> dict[str, str]:
    config = folder / "config.json"
    has_own_code = config.is_file() and b'"auto_map"' in config.read_bytes()
    return _of_matches(folder, (*_WEIGHTS, "*.py") if has_own_code else _WEIGHTS)


def of_tokenizer(folder: Path) -> dict[str, str]:
    return _of_matches(folder, _TOKENIZER)


def _of_matches(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    return of_files(folder, [file.name for pattern in patterns for file in sorted(folder.glob(pattern))])


def of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Of those that are there."""
    return {name: file_digest(folder / name) for name in names if (folder / name).is_file()}


def file_digest(file: Path) -> str:
    """Of the content, since times change in a copy. Every rank does this, so a large file is only sampled."""
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        digest = xxhash.xxh3_128(str(size).encode())
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            stream.seek(start)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def may_differ(file: Path, since: float) -> bool:
    """Whether it could have changed since that time, and kept its digest."""
    status = file.stat()
    return status.st_size // _SAMPLES > _SAMPLE_BYTES and status.st_mtime > since
