"""When a response is over, and what its text is."""

from collections.abc import Callable, Sequence

from distcap.format.shard.sample import Finish

Decode = Callable[[list[int]], str]

_CONTEXT = 4
"""Tokens that are decoded before a stretch. Alone, it could lose its first space or half a character."""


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
            latest = self._text(tokens, max(start, len(tokens) - self._reach))
            if any(string in latest for string in self._stop):
                return "stop"
        return "length" if len(tokens) >= longest else None

    def text(self, tokens: list[int], start: int, finish: Finish) -> str:
        """Without the token or the string that ended it."""
        text = self._text(tokens[:-1] if finish == "eos" else tokens, start)
        return text[: min((text.index(string) for string in self._stop if string in text), default=None)]

    def _text(self, tokens: list[int], start: int) -> str:
        first = max(0, start - _CONTEXT)
        before, whole = self._decode(tokens[first:start]), self._decode(tokens[first:])
        if whole.startswith(before):
            return whole[len(before) :]
        return self._decode(tokens[start:])  # The stretch begins inside a character.
