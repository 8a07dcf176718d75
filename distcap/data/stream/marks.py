"""Finds the characters that a job's positions name in a document's text, and the tokens that overlap them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distcap.data.formats.columns import as_text
from distcap.data.formats.reader import Malformed
from distcap.data.stream.chat.turns import Chars, Turns
from distcap.format.row_selection import Flags

Target = str | Chars | None
"""What a record's columns say: the text to match, or a span's offsets. None for an empty cell."""

_OFFSET = re.compile(r"\s*([0-9]{1,15})(\.0*)?\s*")  # pandas saves a column with gaps as floats.


def target_of(cells: Sequence[tuple[str, Any]], content: object) -> Target:
    """From the one cell of a match, or the two of a span, each with its column's name."""
    for name, value in cells:
        if isinstance(value, list | dict | np.ndarray):
            raise Malformed(f"the column {name!r} holds several values, and positions take one")
    texts = ["" if value is None or value != value else as_text(value) for _, value in cells]
    if not all(text.strip() for text in texts):
        return None
    if len(cells) == 1:
        return texts[0]
    offsets = []
    for (name, _), text in zip(cells, texts, strict=True):
        if not (found := _OFFSET.fullmatch(text)):
            raise Malformed(f"the column {name!r} holds {text[:40]!r}, not an offset of 0 or more")
        offsets.append(int(found[1]))
    start, end = offsets
    if start > end:
        raise Malformed(f"its span starts at {start:,}, after its end at {end:,}")
    if isinstance(content, str) and end > len(content):
        raise Malformed(f"its span ends at {end:,}, and the text has {len(content):,} characters")
    return start, end


def target_chars(targets: Mapping[str, Target], text: str, turns: Turns | None) -> dict[str, list[Chars]]:
    """In a chat only the messages' words are searched: a header may well spell the value too."""
    found: dict[str, list[Chars]] = {}
    for mark, target in targets.items():
        if isinstance(target, str):
            places = [text.rfind(target, *words) for words in (turns.words() if turns else [(0, len(text))])]
            start = max(places, default=-1)
            target = None if start < 0 else (start, start + len(target))
        elif target and turns:
            target = turns.in_last_question(*target)
        found[mark] = [target] if target and target[0] < target[1] else []
    return found


def overlapping(
    encoding: Any, spans: Mapping[str, list[Chars]], part: slice = slice(None), shift: int = 0
) -> dict[str, Flags]:
    """For each mark, which tokens of an encoding's `part` overlap a span. Its text starts at `shift`."""
    starts, ends = np.array(encoding.offsets[part], np.int64).reshape(-1, 2).T + shift
    # A lone space that SentencePiece puts before a word is given the offsets of the word's first character.
    word_ends, tokens = ends.copy(), encoding.tokens[part]
    for at in np.flatnonzero(starts[:-1] == starts[1:]):
        word_ends[at] = starts[at] if tokens[at] == "\u2581" else ends[at]
    marks = {mark: np.zeros(len(starts), bool) for mark in spans}
    for mark, flags in marks.items():
        is_written = mark in ("assistant", "response")  # The model must write that space too.
        for start, end in spans[mark]:
            flags |= ((ends if is_written else word_ends) > start) & (starts < end)
    return marks
