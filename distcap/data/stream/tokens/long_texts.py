"""Tokenises a long text in windows, since a tokenizer holds about 200 bytes for each byte that it is given.

Neighbouring windows overlap, and are joined only at tokens on which both agree. So neither the space that a
tokenizer puts before a text, nor a word that a window's edge cuts, reaches the result.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from distcap.data.formats.reader import warn_once

LONG_TEXT = 500_000
"""Characters, like the sizes below."""

_WINDOW = 250_000
_OVERLAP = 8_000
_COSTLY_WINDOW = 4_000_000
_LONGEST_TOKEN = 256
_AGREEING_TOKENS = 8

_Encode = Callable[[str], list[int]]


class TextWindow(NamedTuple):
    start: int
    end: int
    ids: list[int]
    """Of `text[start:end]` alone."""
    first: int = 0
    stop: int | None = None
    """`ids[first:stop]` are its part of the whole text's tokens."""


def windows(text: str, encode: _Encode, origin: str) -> Iterator[TextWindow]:
    size = _WINDOW
    window = _window(text, 0, size, encode)
    while window.end < len(text):
        if seam := _seam(text, window, encode):
            yield window._replace(stop=seam[0])
            window, size = seam[1], _WINDOW
            continue
        size *= 2
        if size >= _COSTLY_WINDOW:
            warn_once(
                f"{origin}: a long stretch of it can only be tokenised whole, which may take gigabytes of "
                "memory. To leave such documents out, lower data.max_doc_bytes and set data.on_bad_row=skip."
            )
        window = _window(text, window.start, size, encode)._replace(first=window.first)
    yield window


def _window(text: str, start: int, size: int, encode: _Encode) -> TextWindow:
    """It ends with a whole word if it can: how a run of digits or spaces is split may depend on its end."""
    part = text[start : start + size]
    if start + size < len(text) and len(words := part.rsplit(maxsplit=1)) == 2 and len(words[0]) > size // 2:
        part = words[0]
    return TextWindow(start, start + len(part), encode(part))


def _seam(text: str, window: TextWindow, encode: _Encode) -> tuple[int, TextWindow] | None:
    """Where the window's tokens stop, and the next window. The overlap, tokenised alone, lines them up."""
    # In a run of one character, only a start that is in step with the window's tokens gives the same ones.
    for start in range(window.end - _OVERLAP, window.end - _OVERLAP - _LONGEST_TOKEN, -1):
        overlap = encode(text[start : window.end])
        if len(overlap) < _AGREEING_TOKENS:
            return None
        same_end = _common_start(overlap[::-1], window.ids[: -len(overlap) - 1 : -1])
        if same_end >= max(_AGREEING_TOKENS, len(overlap) // 2):
            following = _window(text, start, _WINDOW, encode)
            same_start = _common_start(overlap, following.ids)
            if same_start + same_end - len(overlap) < _AGREEING_TOKENS:
                return None
            return len(window.ids) - len(overlap) + same_start, following._replace(first=same_start)
    return None


def _common_start(ids: list[int], others: list[int]) -> int:
    pairs = enumerate(zip(ids, others, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(ids), len(others)))
