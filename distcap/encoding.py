"""Detects the encoding of a text file, for job files and sources alike."""

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def detect_encoding(head: bytes) -> str | None:
    """A codec's name, or None for binary data. The bytes may end in the middle of a character."""
    import chardet  # Here, since reading an output never needs it.

    found = chardet.detect(head, max_bytes=len(head) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"]
