"""Finds the files that an `sae` key names, on disk or on the Hub, and pins them for the plan."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from distcap.errors import DistcapError, reported_under
from distcap.format.plan.model_plan import Pinned
from distcap.job.secrets import redacted
from distcap.model.loading.digests import file_digest
from distcap.model.loading.pinning import AbsentFileError, fetch
from distcap.model.sae.formats import GEMMA_SCOPE_FILE, SAELENS_FILE, SETTINGS_FILE, SPARSIFY_FILE, SPLICE_KEY
from distcap.storage.hub_cache import commit_of

_WEIGHTS = (SAELENS_FILE, SPARSIFY_FILE, GEMMA_SCOPE_FILE)
_EXPECTED = (
    f"It should be a .npz file, or a folder with {', '.join(_WEIGHTS[:2])} or {_WEIGHTS[2]}. "
    "A splice can load any other format with model.splice.loader."
)
_FORMS = "Give a path, or OWNER/REPOSITORY[/PATH] on the Hub."
_OTHERS_SHOWN = 3


def pin_sae(name: str, revision: str | None, seconds: float, key: str = SPLICE_KEY) -> Pinned:
    """`files` lists the weights first, then any settings."""
    if "://" in name:
        raise DistcapError(f"{key}: {redacted(name)} is a URL. {_FORMS}")
    path = Path(name).expanduser()
    # A Hub id is OWNER/REPOSITORY, so a mistyped path under a folder that is here never goes to the Hub.
    if path.exists() or name.startswith(".") or len(path.parts) < 2 or Path(path.parts[0]).is_dir():
        if revision is not None:
            raise DistcapError(f"model.splice.revision: {name} is a path, which has none. Leave it out.")
        with reported_under(key):
            files = local_files(path)
        digests = {file.name: file_digest(file) for file in files}
        return Pinned(name=str(files[0].parent.resolve()), revision=None, files=digests)
    return _pin_on_hub(key, "/".join(path.parts[:2]), PurePosixPath(*path.parts[2:]), revision, seconds)


def local_files(path: Path) -> list[Path]:
    if not path.exists():
        raise DistcapError(f"there is no {path}. {_FORMS}")
    for names in _layouts(PurePosixPath(path)):
        if Path(names[0]).is_file():
            if not Path(names[-1]).is_file():
                raise DistcapError(f"{names[0]} has no {SETTINGS_FILE} beside it. Copy the two together.")
            return [Path(name) for name in names]
    inside = sorted(str(file.parent) for name in _WEIGHTS for file in path.glob(f"*/{name}"))
    advice = (
        f"Choose one of those in it, such as {', '.join(inside[:_OTHERS_SHOWN])}." if inside else _EXPECTED
    )
    raise DistcapError(f"{path} is not an SAE. {advice}")


def _layouts(path: PurePosixPath) -> Iterator[list[str]]:
    """The sets of files that a path may stand for."""
    for weights in [path] if path.suffix == ".npz" or path.name in _WEIGHTS else [path / n for n in _WEIGHTS]:
        yield (
            [str(weights)]
            if weights.suffix == ".npz"
            else [str(weights), str(weights.with_name(SETTINGS_FILE))]
        )


def _pin_on_hub(
    key: str, repository: str, inside: PurePosixPath, revision: str | None, seconds: float
) -> Pinned:
    """It asks for each layout in turn: a listing would not work offline, and some have 10,000 files."""
    absent: AbsentFileError | None = None
    for names in _layouts(inside):
        try:
            weights = fetch(key, repository, revision, names[0], {}, seconds)
        except AbsentFileError as error:
            absent = error
            continue
        commit = commit_of(weights)
        files = {name: file_digest(fetch(key, repository, commit, name, {}, seconds)) for name in names}
        return Pinned(name=repository, revision=commit, files=files)
    assert absent is not None
    if not absent.answered:
        raise absent
    raise DistcapError(
        f"{key}: {repository / inside} on the Hub is not an SAE. "
        f"Name one inside a repository as OWNER/REPOSITORY/PATH. {_EXPECTED}"
    )
