"""Checks for the optional dependencies."""

from importlib.util import find_spec

from distcap.errors import DistcapError

_MODULES = {"s3": "s3fs", "peft": "peft", "hdf5": "h5py", "xlsx": "openpyxl", "plot": "matplotlib"}


def require_extra(extra: str, purpose: str) -> None:
    """Refuse with the install command, unless the extra is there. Call it before importing its module."""
    module = _MODULES[extra]
    if find_spec(module) is None:
        raise DistcapError(
            f"{purpose} needs the '{extra}' extra. Run `pip install {module}`, "
            f"or `pip install '.[{extra}]'` in distcap's folder."
        )
