"""`distcap init`: writes a job file and the launch scripts to start from."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from distcap.cli.printing import say, say_table
from distcap.errors import DistcapError

# In a checkout, starter/launch is a link to launch/, so the scripts exist once. A wheel holds the files.
_STARTER = Path(__file__).with_name("starter")
_PATTERNS = ("*.yaml", "launch/*.sh", "launch/*.sbatch", "launch/accelerate/*.yaml")


def init(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where to write them.")] = Path(),
) -> None:
    """Write a commented job file and the SLURM scripts. Files that are there are left alone."""
    sources = [source for pattern in _PATTERNS for source in sorted(_STARTER.glob(pattern))]
    targets = {source: folder / source.relative_to(_STARTER) for source in sources}
    say_table(("wrote" if _copy(source, target) else "kept", target) for source, target in targets.items())
    say(f"\nTo run the job:\n    distcap generate {shlex.quote(str(folder / 'job.yaml'))}")


def _copy(source: Path, target: Path) -> bool:
    """False if something is there already."""
    if target.is_symlink():
        return False
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            return False
        # A wheel need not keep the modes of its files.
        target.touch(0o777 if source.suffix == ".sh" else 0o666, exist_ok=False)
        try:
            target.write_bytes(source.read_bytes())
        except OSError:
            target.unlink()  # Or the next try would keep the stump.
            raise
    except OSError as error:
        raise DistcapError(f"cannot write {target} ({error.strerror}). Choose another folder.") from None
    return True
