"""The versions of the libraries that can move a row."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from distcap.format.output.rank_record import read_rank_records
from distcap.storage.folder import Folder

_OF_THE_MODEL = ("torch", "transformers")
_DECODERS = ("pillow", "pillow-heif", "soundfile", "soxr")


def installed_versions() -> dict[str, str]:
    found = {}
    for name in ("distcap", "tokenizers", *_OF_THE_MODEL, *_DECODERS):
        with suppress(PackageNotFoundError):  # The decoders are extras.
            found[name] = version(name)
    return found


def changed_versions(folder: Folder, *, decoders: bool) -> list[str]:
    """A phrase for each library of which a rank that wrote shards had another version than this one."""
    names, here = _OF_THE_MODEL + (_DECODERS if decoders else ()), installed_versions()
    theirs = {
        pair for record in read_rank_records(folder) if record.shards for pair in record.versions.items()
    }
    return [
        f"{name} {then} (here {here[name]})"
        for name, then in sorted(theirs)
        if name in names and here.get(name, then) != then
    ]
