"""When a response is over, and what its text is."""

from collections.abc import Callable, Sequence

from distcap.format.shard.sample import Finish

Decode = Callable[[list[int]], str]

_CONTEXT = 4
"""Tokens that are decoded before a stretch. Alone, it could lose its first space."""
_CONTINUATION_BYTES = 3
"""The most that a character has in UTF-8, after its first."""


class Endings:
    """`tokens` are always a prompt, and its response from `start` on."""

    def __init__(self, end_ids: Sequence[int], stop: Sequence[str], decode: Decode) -> None:
        self._end_ids, self._stop, self._decode = set(end_ids), stop, decode
        # A token stands for at least a byte.
        self._reach = max((len(string.encode()) for string in stop), default=0) + _CONTEXT

    def finish(self, tokens: list[int], start: int, longest: int) -> Finish | None:
        """Why the latest token ends the response, if it does."""
        if tokens[-1] in self._end_ids:
            return "eos"
        if self._stop:
            first = len(tokens) - self._reach
            if first - _CONTINUATION_BYTES < start:
                latest = self._text(tokens, start)
            else:
                _, latest = self._from_a_whole_character(tokens, first, len(tokens))
            if any(string in latest for string in self._stop):
                return "stop"
        return "length" if len(tokens) >= longest else None

    def text(self, tokens: list[int], start: int, finish: Finish) -> str:
        """Without the token or the string that ended it."""
        text = self._text(tokens[:-1] if finish == "eos" else tokens, start)
        return text[: min((text.index(string) for string in self._stop if string in text), default=None)]

    def _text(self, tokens: list[int], start: int) -> str:
        first, before = self._from_a_whole_character(tokens, max(0, start - _CONTEXT), start)
        whole = self._decode(tokens[first:])
        if whole.startswith(before):
            return whole[len(before) :]
        return self._decode(tokens[start:])  # Its first tokens changed how those before them read.

    def _from_a_whole_character(self, tokens: list[int], start: int, end: int) -> tuple[int, str]:
        """A start at or just before this one, and the text from there.

        For half a character, a SentencePiece tokenizer turns the whole run of byte tokens into U+FFFD.
        """
        for first in range(start, max(0, start - _CONTINUATION_BYTES) - 1, -1):
            if not (text := self._decode(tokens[first:end])).startswith("\ufffd"):
                break
        return first, text
