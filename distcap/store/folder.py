"""Chooses the kind of folder that a path or URL needs."""

import os
from collections.abc import Mapping
from typing import Any

from distcap.store.filesystems import S3_SCHEMES
from distcap.store.folders.base import Folder
from distcap.store.folders.local import LocalFolder
from distcap.store.folders.remote import RemoteFolder
from distcap.store.folders.s3 import S3Folder
from distcap.store.retry import DEFAULT_RETRY_SECONDS


def open_folder(
    url: str, options: Mapping[str, Any] | None = None, retry_seconds: float = DEFAULT_RETRY_SECONDS
) -> Folder:
    if "://" not in url or url.startswith(("file://", "local://")):
        path = url.partition("://")[2] or url
        return LocalFolder(url, os.path.abspath(os.path.expanduser(path)), retry_seconds)
    kind = S3Folder if url.startswith(S3_SCHEMES) else RemoteFolder
    return kind(url, options or {}, retry_seconds)
