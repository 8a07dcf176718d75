"""Warnings about a file, given once however often the file is opened."""

import functools
import logging


@functools.lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)
