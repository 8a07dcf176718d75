"""Reads JSON: a record a line, an array of records, or records laid out over several lines."""

import codecs
import json
import re
from collections.abc import Iterator

from distcap.data.formats.reader import PLAIN_COLUMN, Malformed, RawRecord
from distcap.data.formats.text.lines import LineReader
from distcap.data.sources.names import JSON_LINES, extension
from distcap.format.plan.data_plan import Piece

_INSIDE_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.S)
_NESTED_PUNCTUATION = re.compile(rb'["\[\]{}]')
_OUTER_PUNCTUATION = re.compile(rb'["\[\]{},]')
# How ids, an array or a chat begin, as against a list of records.
_LIST_DOCUMENT = re.compile(rb'\[\s*([-\d\[]|\{\s*"(role|from)")')


class FloatWithText(float):
    """A number that remembers its text in the file, since `1.50` as text is not `1.5`."""

    spelling: str

    def __new__(cls, spelling: str) -> "FloatWithText":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


_parse = json.JSONDecoder(parse_float=FloatWithText, strict=False).decode


def _is_json(raw: bytes) -> bool:
    try:
        _parse(raw.decode("latin1"))
    except (ValueError, RecursionError):
        return False
    return True


class JsonReader(LineReader):
    def records(self) -> Iterator[RawRecord]:
        self.open()
        for raw in self._values() if self._layout() != "lines" else self._lines():
            try:
                text = None if raw is None else self.decode(raw)
                if text is not None and not text.strip():
                    continue
                record = self._record(text)
            except Malformed as problem:
                record = str(problem), 0
            self.row += 1
            yield record

    def _record(self, text: str | None) -> RawRecord:
        if text is None:
            raise Malformed(self.options.too_large)
        try:
            value = _parse(text)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply, or too long a number").lower()
            raise Malformed(f"not valid JSON ({re.sub(r'( starting)? at$', '', cause)})") from None
        return value if isinstance(value, dict) else {PLAIN_COLUMN: value}, len(text)

    def _first_line(self) -> tuple[bytes, bytes]:
        """It, and the rest of the head."""
        return self.head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[::2]

    def has_several_lines(self) -> bool:
        first, rest = self._first_line()
        return bool(rest.strip(b" \t\r\n\x1a")) and _is_json(first)

    def _layout(self) -> str:
        """By the content, since files named .json hold lines as often as arrays."""
        first, rest = self._first_line()
        if self.piece.end is not None or self.has_several_lines():
            return "lines"
        if first.startswith(b"["):
            is_named_lines = extension(self.file.name) in JSON_LINES
            return "lines" if is_named_lines and _LIST_DOCUMENT.match(first) else "array"
        is_indented = rest.lstrip().startswith(b'"') and first.rstrip().endswith((b"{", b"[", b","))
        return "objects" if first.startswith(b"{") and is_indented else "lines"

    def _lines(self) -> Iterator[bytes | None]:
        for line in self.lines():
            self.first_line = self.line
            yield line

    def _values(self) -> Iterator[bytes | None]:
        """Finds where each value ends without parsing it, so that a bad or huge one can be passed over."""
        limit = self.options.data.max_doc_bytes
        if self.at == 0 and self._layout() == "array":
            self.at = self._array_start()
            self.line = self.head.count(b"\n", 0, self.at)
        is_open = self._layout() == "array"
        held: list[bytes] = []
        size = breaks = 0
        for part, sign in _parts(self.blocks(), is_open):
            size, breaks = size + len(part), breaks + part.count(b"\n")
            held.append(part)
            if size > limit:
                held.clear()
            if sign is None:
                continue
            raw = b"".join(held).rstrip(b"\x1a")
            self.first_line = self.line + 1 + raw.count(b"\n", 0, len(raw) - len(raw.lstrip()))
            # A closing bracket is left in place, so that a reader opened here still finds the array whole.
            self.at += size + (sign == b",")
            self.line += breaks
            if not sign and is_open:
                raise self.file.damaged("JSON array", f"it ends at line {self.line + 1} with no ]")
            yield raw if size <= limit else None
            if sign == b"]":
                self.at, is_open = self.at + 1, False
                if self.file.layout == "wrapped":
                    return
            held, size, breaks = [], 0, 0

    def _array_start(self) -> int:
        return self.head.index(b"[") + 1

    def split(self, size: int) -> list[Piece]:
        self.open()
        return self.split_at_lines(size) if self._layout() == "lines" else [self.piece]


def _parts(blocks: Iterator[bytes], in_array: bool) -> Iterator[tuple[bytes, bytes | None]]:
    """Runs of bytes, each with the punctuation that ends its value: None if it goes on, empty at the end."""
    depth, in_string, skip = 0, False, 0
    for block in blocks:
        start, at, skip = 0, skip, 0
        while at < len(block):
            if in_string:
                inside = _INSIDE_STRING.match(block, at)
                assert inside is not None
                at = inside.end() + 1
                in_string = block[at - 1 : at] != b'"'
                skip = block[at - 1 : at] == b"\\"  # An escape that the block's end cuts in two.
                continue
            found = (_NESTED_PUNCTUATION if depth else _OUTER_PUNCTUATION).search(block, at)
            if found is None:
                break
            sign, at = found[0], found.end()
            if sign == b'"':
                in_string = True
            elif sign in b"[{":
                depth += 1
            elif depth:
                depth -= 1
                if not depth and not in_array:
                    yield block[start:at], b"}"
                    start = at
            elif sign != b"}":
                yield block[start : at - 1], sign
                start, in_array = at, in_array and sign == b","
        yield block[start:], None
    yield b"", b""
