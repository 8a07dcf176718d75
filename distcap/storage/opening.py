"""Chooses the kind of folder that a path or URL needs."""

import os
import re
from collections.abc import Mapping
from typing import Any

from distcap.errors import DistcapError
from distcap.storage.filesystems import S3_SCHEMES
from distcap.storage.folder import Folder
from distcap.storage.local import LocalFolder
from distcap.storage.remote import RemoteFolder
from distcap.storage.retry import DEFAULT_RETRY_SECONDS
from distcap.storage.s3.folder import S3Folder


def open_folder(
    url: str, options: Mapping[str, Any] | None = None, retry_seconds: float = DEFAULT_RETRY_SECONDS
) -> Folder:
    if "://" not in url or url.startswith(("file://", "local://")):
        return LocalFolder(url, _local_root(url.partition("://")[2] or url), retry_seconds)
    kind = S3Folder if url.startswith(S3_SCHEMES) else RemoteFolder
    return kind(url, options or {}, retry_seconds)


def _local_root(path: str) -> str:
    """Refuses the slips that would fill the current disk with what was meant for another."""
    root = os.path.abspath(os.path.expanduser(path))
    if os.path.exists(root):
        return root
    if scheme := re.match(r"([a-z][a-z0-9]+):/", path):
        raise DistcapError(
            f"the output starts with {scheme[0]}, but a URL starts with {scheme[0]}/. "
            "Add the slash; in Python, pathlib drops it, so pass a str."
        )
    if variable := re.search(r"\$(\{\w+\}|[A-Z_]\w*)", path):
        raise DistcapError(
            f"{path}: distcap does not expand {variable[0]}. Write the path out, or let the shell do it, "
            f"as in the override output={path}."
        )
    return root
