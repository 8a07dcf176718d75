"""Settles each file's format by its first bytes. Only planning does this, so a rerun reads as it planned."""

import codecs
import collections
import contextlib
import csv
import itertools
import re
import zipfile
from typing import NamedTuple

from distcap.data.formats.blocks import as_stream, decompress, is_compressed, join_blocks, read_blocks
from distcap.data.formats.columns import USUAL_NAMES, matching
from distcap.data.formats.reader import MEDIA_COLUMNS, ReadOptions, warn_once
from distcap.data.formats.text.json_objects import object_layout
from distcap.data.formats.text.json_values import JsonReader
from distcap.data.formats.text.lines import not_text, other_format
from distcap.data.sources.files import RangeFile
from distcap.data.sources.listed_files import is_listed
from distcap.data.sources.names import JSON_LINES, extension, format_of
from distcap.data.sources.opening import SourceFiles
from distcap.encoding import binary_type, detect_encoding
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import TEXT_FORMATS, Format, Layout, Piece, Source, SourceFile

_HEAD_BYTES = 1 << 13
_LOCAL_FILES_CHECKED = 256
_LARGE_SOURCE, _LARGE_SOURCE_FILES_CHECKED = 2**30, 64  # A small budget reads little else of such a one.
_REMOTE_FILES_CHECKED = 4
_MAGIC: dict[bytes, Format] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\x93NUMPY": "npy",
    b"\x89HDF": "hdf5",
}
_ARROW_STREAM = re.compile(rb"\xff\xff\xff\xff...\0\x10\0\0\0", re.S)
_JSON = re.compile(r'\s*(\{\s*"|\[\s*(\{|"(\\.|[^"\\])*+("\s*[,\]]|$)|-?\d+\s*,\s*-?\d|\[\s*[-\d{"]))')
_FASTA = re.compile(r"(;.*\n|\n)*(>.*\n([A-Za-z*.-]*[ \t]*\n)*+)+")
# A quoted mail starts with > too, and a reply may be one word.
_RESIDUES = re.compile(r"^([A-Z*-]{3,}|[ACGTUNacgtun-]{8,}|[a-z]{30,})[ \t]*$", re.M)
_FASTQ = re.compile(r"@.*\n[A-Za-z.]+\n\+.*\n")


class _Guess(NamedTuple):
    format: Format
    looks_like: str
    is_certain: bool = False
    may_be_prose: bool = False


def detect_formats(files: SourceFiles, options: ReadOptions) -> Source:
    """Looks at each file whose name says nothing, and at the first few of each extension that does.

    A source may have a million remote files. The rest of an extension's are looked at only if those few
    have a layout that has to be recorded.
    """
    data, settled = options.data, list(files.source.files)
    if data.kind == "bytes" or data.text_unit == "file" or is_listed(files.source):
        return files.source
    is_large = sum(file.size for file in settled) > _LARGE_SOURCE
    few = _LARGE_SOURCE_FILES_CHECKED if is_large else _LOCAL_FILES_CHECKED
    few = _REMOTE_FILES_CHECKED if files.source.is_remote else few
    seen: collections.Counter[str] = collections.Counter()
    with_layouts: set[str] = set()
    for index, planned in enumerate(settled):
        ending = extension(planned.name)
        seen[ending] += 1
        if seen[ending] <= few or ending in with_layouts or not format_of(planned.name, data):
            with contextlib.closing(files.open(index)) as file:
                settled[index] = _settled(planned, file, options)
            with_layouts |= {ending} if settled[index].layout else set()
    return files.source.model_copy(update={"files": settled})


def _settled(planned: SourceFile, file: RangeFile, options: ReadOptions) -> SourceFile:
    named = format_of(file.name, options.data)
    if named == "webdataset" and options.data.format == "auto" and not _holds_samples(file, options):
        raise not_text(file, "a tar archive")
    format_ = named or _binary_format(file)
    if format_ is None or format_ in TEXT_FORMATS:
        format_ = _text_format(file, named, options)
    return planned.model_copy(update={"format": format_, "layout": _layout(file, format_, options)})


def _holds_samples(file: RangeFile, options: ReadOptions) -> bool:
    """Rather than a table or a long text that somebody has packed up."""
    if options.data.kind in MEDIA_COLUMNS:
        return True
    from distcap.data.formats.tars import WebDatasetReader

    first = list(itertools.islice(WebDatasetReader(file, Piece(0, file.size), options).records(), 2))
    return len(first) == 2 and all(
        isinstance(fields, str) or fields.keys() & {"txt", "json", *options.needed} for fields, _ in first
    )


def _layout(file: RangeFile, format_: Format, options: ReadOptions) -> Layout | None:
    if format_ == "json" and extension(file.name) not in JSON_LINES:
        return object_layout(JsonReader(file, Piece(0, file.size), options))
    if format_ == "npy" and options.data.kind != "arrays":
        from distcap.data.formats.arrays import npy_header

        return "flat" if len(npy_header(file).shape) == 1 else None
    return "flat" if format_ in ("uint16", "uint32") else None


def _binary_format(file: RangeFile) -> Format | None:
    head = file.read(0, 16)
    if head.startswith(b"PK\x03\x04"):
        with contextlib.suppress(zipfile.BadZipFile, OSError, ValueError):
            return "xlsx" if "xl/workbook.xml" in zipfile.ZipFile(file.open()).namelist() else None
    if _ARROW_STREAM.match(head):
        return "arrow"
    return next((format_ for magic, format_ in _MAGIC.items() if head.startswith(magic)), None)


def _head(file: RangeFile) -> bytes:
    head = file.read(0, _HEAD_BYTES)
    if is_compressed(head):
        head = join_blocks(decompress(file, as_stream(read_blocks(file)), _HEAD_BYTES), _HEAD_BYTES)
    return head[:_HEAD_BYTES]


def _text_format(file: RangeFile, named: Format | None, options: ReadOptions) -> Format:
    data, head = options.data, _head(file)
    if data.format == "text":
        return "text"
    encoding = data.encoding or detect_encoding(head) or "utf-8"
    text = codecs.decode(head, encoding, "replace").removeprefix("\ufeff")
    what = None if data.encoding else other_format(head, encoding) or binary_type(head)
    # Where the name says text, control characters alone do not say otherwise.
    if what and not (named and what == "binary" and "\ufffd" not in text[:-1]):
        raise not_text(file, what)
    if named and (named != "text" or data.format != "auto"):
        return named
    if not named and not data.encoding and encoding in ("utf-16-le", "utf-16-be"):
        # Small 16-bit ids are also valid UTF-16.
        if extension(file.name) == "bin":
            raise not_text(file, "binary")
        warn_once(f"{file.location} is read as UTF-16 text. If it holds token ids, set data.format=uint16.")
    guess = _guess(re.sub(r"\r\n?", "\n", text), len(head) < _HEAD_BYTES, options)
    if guess is None:
        return "csv" if data.delimiter and not named else "text"
    if not named and (guess.is_certain or data.delimiter):
        return guess.format
    remedy = "Set data.format=text if each line is a document"
    remedy += ", or else convert it." if guess.format == "text" else f", or else data.format={guess.format}."
    if not named and not guess.may_be_prose:
        raise DistcapError(f"{file.location} looks like {guess.looks_like}, not prose", remedy=remedy)
    warn_once(f"{file.location} is read as plain text, but looks like {guess.looks_like}. {remedy}")
    return "text"


def _guess(text: str, is_whole: bool, options: ReadOptions) -> _Guess | None:
    if _JSON.match(text):
        return _Guess("json", "JSON", is_certain=True)
    if _FASTA.fullmatch(text + "\n") and _RESIDUES.search(text):
        return _Guess("fasta", "FASTA", is_certain=True)
    if _FASTQ.match(text):
        return _Guess("text", "FASTQ")
    tables = (_as_table(text, delimiter, is_whole, options) for delimiter in "\t,;|")
    return max(
        filter(None, tables), key=lambda guess: (guess.is_certain, not guess.may_be_prose), default=None
    )


def _as_table(text: str, delimiter: str, is_whole: bool, options: ReadOptions) -> _Guess | None:
    """Rows of one width. In prose a space follows a comma, and the commas of its lines differ in number."""
    lines = [line + "\n" for line in text.split("\n")]
    rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row))]
    if not rows:
        return None
    format_: Format = "tsv" if delimiter == "\t" else "csv"
    has_the_name = any(matching(name, rows[0]) for name in options.needed or USUAL_NAMES)
    whole_rows = rows if is_whole else rows[:-1] or rows
    width, count = collections.Counter(map(len, whole_rows)).most_common(1)[0]
    if has_the_name:
        is_certain = len(rows[0]) == width > 1 and len(rows) > 1
        return _Guess(format_ if len(rows[0]) > 1 else "csv", "a table", is_certain, may_be_prose=True)
    # A title may stand above the header.
    if width < 2 or count < 2 or count < min(0.9 * len(whole_rows), max(3, len(whole_rows) - 2)):
        return None
    first = next(row for row in rows if len(row) == width)
    is_spaced = any(cell.startswith(" ") for cell in first[1:]) or not any(row[0] for row in rows)
    return _Guess(format_, "a table", may_be_prose=is_spaced)
