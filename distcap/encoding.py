"""Detects the encoding of a text file, for job files and sources alike, or that it is not text."""

import re

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_TOO_SHORT_TO_DETECT = {rb"([^\0]\0){1,8}": "utf-16-le", rb"(\0[^\0]){1,8}": "utf-16-be"}
_CONTROL_BYTES = re.compile(rb"[\0-\x06\x0e-\x19\x1c-\x1f]")  # Not those of terminals and old editors.
_MEDIA = {"image": "an image", "audio": "a sound file", "video": "a video"}


def detect_encoding(head: bytes) -> str | None:
    """A codec's name, or None for binary data. The bytes may end in the middle of a character."""
    import chardet  # Here, since reading an output never needs it.

    found = chardet.detect(head, max_bytes=len(head) + 1, include_encodings=_ENCODINGS, compat_names=False)
    short = (name for pattern, name in _TOO_SHORT_TO_DETECT.items() if re.fullmatch(pattern, head))
    return found["encoding"] or next(short, None)


def binary_type(head: bytes) -> str | None:
    """What a file is, such as "an image (image/png)" or just "binary". None if it may be text."""
    import chardet

    if not _CONTROL_BYTES.search(head) or detect_encoding(head):
        return None
    media_type = chardet.detect(head)["mime_type"] or ""
    if media_type == "application/x-tar":
        return "a tar archive"
    if media_type.startswith(("text/", "application/octet-stream")):
        return "binary"
    return f"{_MEDIA.get(media_type.partition('/')[0], 'a binary file')} ({media_type})"
