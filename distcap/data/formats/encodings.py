"""Works out how a text file is encoded, and decodes it."""

import codecs
import re
from collections.abc import Iterator

from distcap.data.formats.reader import Malformed, warn_once
from distcap.errors import DistcapError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Western text has its accents in ones and twos; longer runs are another alphabet.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|\xff\xfe|\xfe\xff")
_ADVICE = "if the file has another encoding, name it in data.encoding"


def wide_encoding(head: bytes, given: str | None) -> str | None:
    """The encoding, if it is one whose line breaks are not the byte 10, such as UTF-16."""
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if given:
        is_wide = len("\n\n".encode(given)) - len("\n".encode(given)) > 1
        return (marked or given) if is_wide else None
    if marked:
        return marked
    even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(min(len(head), 4096) / 20, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def as_utf8(blocks: Iterator[bytes], encoding: str, location: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(blocks, encoding):
            yield text.encode()
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise DistcapError(f"{location} is not {encoding} text ({reason}); {_ADVICE}.") from None


def _has_utf8_letters(raw: bytes) -> bool:
    text = raw.decode(errors="replace")
    broken = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - broken > broken


class Decoder:
    """UTF-8, or else Windows-1252 where nothing speaks against it. No record depends on those before it."""

    def __init__(self, head: bytes, given: str | None, location: str) -> None:
        self._head = head
        self._given = given
        self._location = location
        self._may_be_western: bool | None = None

    def __call__(self, raw: bytes) -> str:
        try:
            text = raw.decode(self._given or "utf-8")
        except UnicodeError:
            text = self._western(raw)
        return text.removeprefix("\ufeff")

    def _western(self, raw: bytes) -> str:
        if self._may_be_western is None:
            is_utf8 = self._head.startswith(codecs.BOM_UTF8) or _has_utf8_letters(self._head)
            self._may_be_western = not (self._given or is_utf8 or _NOT_WESTERN.search(self._head))
        if self._may_be_western and not _NOT_WESTERN.search(raw) and not _has_utf8_letters(raw):
            text = raw.decode("cp1252", errors="replace")
            if "\ufffd" not in text:
                warn_once(f"{self._location} is not UTF-8 and is read as Windows-1252; {_ADVICE}.")
                return text
        raise Malformed(f"not {self._given or 'UTF-8'} text; {_ADVICE}")
