"""Checks for the optional dependencies."""

from importlib.util import find_spec

from distcap.errors import DistcapError

_MODULES = {
    "s3": "s3fs",
    "peft": "peft",
    "hdf5": "h5py",
    "xlsx": "openpyxl",
    "plot": "matplotlib",
    "images": "PIL",
    "heic": "pillow_heif",
    "audio": "soundfile soxr",
}


def require_extra(extra: str, purpose: str) -> None:
    """Refuse with the install command, unless the extra is there. Call it before importing its module."""
    modules = _MODULES[extra]
    if any(find_spec(module) is None for module in modules.split()):
        raise DistcapError(
            f"{purpose} needs the '{extra}' extra. Run `pip install {modules.replace('PIL', 'pillow')}`, "
            f"or `pip install '.[{extra}]'` in distcap's folder."
        )
