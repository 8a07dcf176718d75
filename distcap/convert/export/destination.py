"""Where an export goes: it is written under another name, and takes its own only when it is whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from distcap.errors import DistcapError, FailureError
from distcap.job.quantities import format_size

_PART = ".part"


@contextlib.contextmanager
def staged_file(target: Path, expected_bytes: int) -> Iterator[Path]:
    """A path to write to, which becomes `target` if the block ends well."""
    with _reporting_errors(target):
        _refuse_taken(target)
        with _staging_folder(target.with_name(target.name + _PART), expected_bytes) as staging:
            yield staging / target.name
            _sync(staging)
            _refuse_taken(target)
            os.rename(staging / target.name, target)


@contextlib.contextmanager
def staged_folder(target: Path, expected_bytes: int) -> Iterator[Path]:
    """A folder to fill, whose files become those of `target` if the block ends well."""
    with _reporting_errors(target):
        # An empty folder may be a mount point or somebody's working folder, so it is filled, not replaced.
        in_place = target.is_dir() and set(os.listdir(target)) <= {f"export{_PART}", "lost+found"}
        if not in_place:
            _refuse_taken(target)
        path = target / f"export{_PART}" if in_place else target.with_name(target.name + _PART)
        with _staging_folder(path, expected_bytes) as staging:
            yield staging
            _sync(staging)
            # Readers start from the JSON files, so those go last.
            files = sorted(staging.iterdir(), key=lambda file: file.suffix == ".json")
            for old, new in [(f, target / f.name) for f in files] if in_place else [(staging, target)]:
                _refuse_taken(new)
                os.rename(old, new)


def _refuse_taken(target: Path) -> None:
    if os.path.lexists(target):
        raise DistcapError(f"{target} exists, and an export writes over nothing. Choose another --to.")


@contextlib.contextmanager
def _staging_folder(path: Path, expected_bytes: int) -> Iterator[Path]:
    """A fixed, visible name keeps a second export out, and shows what a killed one left."""
    if os.path.lexists(path):
        raise DistcapError(
            f"{path} exists: another export is writing there, or one was killed. "
            "Remove it if none is running, or choose another --to."
        )
    path.mkdir(parents=True)
    try:
        usage = shutil.disk_usage(path)
        if usage.total and usage.free < expected_bytes:
            raise DistcapError(
                f"the export needs about {format_size(expected_bytes)}, and {path.parent} has "
                f"{format_size(usage.free)} free. Free some space, or export less with --hook or --dtype."
            )
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _sync(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "r+b") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def _reporting_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise DistcapError(f"cannot write {target}: {error}. Choose another --to.") from None
    except OSError as error:
        raise FailureError(f"writing {target}: {error}. Check the disk, and export again.") from error
