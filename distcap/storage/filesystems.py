"""Opens fsspec filesystems with the settings that distcap relies on."""

from collections.abc import Mapping
from typing import Any

import fsspec

from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.job.secrets import redacted

S3_SCHEMES = ("s3://", "s3a://")


def filesystem(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """A filesystem and the URL's path on it. On S3 it caches no listing, and leaves retries to us."""
    settings = dict(options)
    if url.startswith(S3_SCHEMES):
        require_extra("s3", "An s3:// URL")
        client = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
        # With more concurrency, s3fs asks for a file's size before reading it: slower, and a vaguer error.
        settings |= {
            "max_concurrency": 1,
            "use_listings_cache": False,
            "config_kwargs": client | settings.get("config_kwargs", {}),
        }
    try:
        fs, path = fsspec.core.url_to_fs(url, **settings)
    except (ImportError, TypeError, ValueError) as error:
        raise DistcapError(
            redacted(f"{url}: cannot open this URL ({error}). Check it and its options.")
        ) from error
    if url.startswith(S3_SCHEMES):
        fs.retries = 1
    return fs, path
