"""Estimates what a source yields: reads a bounded sample from all over it, and builds sequences from that."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from distcap.data.formats.columns import MISSING, as_text, no_such_column, value_of
from distcap.data.formats.reader import Fields
from distcap.data.formats.registry import open_piece, split_files
from distcap.data.plan.partition import stratified_order
from distcap.data.sources.listed_files import is_listed
from distcap.data.sources.listing import shown
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.cells.media import MediaFile
from distcap.data.stream.documents import RECORD_BYTES, Document, LaneEntry, RecordParser
from distcap.data.stream.media import MediaBuilder, MediaDecoder
from distcap.data.stream.sequences import SequenceBuilder
from distcap.data.stream.state import Budget, LanePosition, RunningCounts
from distcap.data.stream.tokens.tokenising import tokenised
from distcap.data.stream.tokens.tokenizer import Tokenizer
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import Kind, Piece, TokenPlan, Volume
from distcap.format.row_selection import RowSelection
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job

TOKENISED_BYTES = 600_000
"""About how much text planning tokenises."""

_PIECES = 16
_SMALLEST_SAMPLE = 1_000_000
_LARGEST_SAMPLE = 16_000_000
_READ_WHOLE_LOCALLY = 8_000_000
_SHOWN_VALUES = 8
_FEWEST_DOCS = 64
_LONGEST_TEXT = 64_000
_BYTES_A_TOKEN = 4


@dataclass
class PieceProfile:
    """What the start of one piece holds."""

    piece: Piece
    covered: float = 0
    """The bytes of the file that it took."""
    read: int = 0
    """What they weigh in a shuffle window."""
    records: int = 0
    docs: list[Document] = field(default_factory=list)
    is_whole: bool = False


class SourceProfile:
    """The starts of pieces: a sixteenth of the source, within bounds, or all of a small one."""

    def __init__(self, job: Job, files: SourceFiles, parser: RecordParser) -> None:
        source, self._labels = files.source, job.data.labels
        self.size = total = sum(file.size for file in source.files)
        self.pieces: list[PieceProfile] = []
        self.values: dict[str, dict[str, None]] = {}
        """Some values of each column that the job filters by or keeps."""
        self._columns: list[str] = []
        is_small = total <= (_SMALLEST_SAMPLE if source.is_remote else _READ_WHOLE_LOCALLY)
        room = _LARGEST_SAMPLE * 2 if is_small else max(_SMALLEST_SAMPLE, min(_LARGEST_SAMPLE, total // 16))
        pieces = split_files(files, total if is_small else total // _PIECES, parser.options)
        limit = room // min(_PIECES, len(pieces))
        for piece in stratified_order(pieces, job.seed):
            self.pieces.append(self._read(files, piece, parser, limit))
            room -= self.pieces[-1].read + RECORD_BYTES
            if room <= 0 or (source.is_remote and not is_small and len(self.pieces) == _PIECES * 4):
                break
        self.is_whole = len(self.pieces) == len(pieces) and all(part.is_whole for part in self.pieces)
        self.docs = [doc for part in self.pieces for doc in part.docs]
        for label in self._labels:
            if label not in self.values:
                raise no_such_column(label, self._columns, parser.options, shown(job.data))

    def _read(self, files: SourceFiles, piece: Piece, parser: RecordParser, limit: int) -> PieceProfile:
        reader, part = open_piece(files, piece, parser.options), PieceProfile(piece)
        with contextlib.closing(reader.file):
            for fields, size in reader.records():
                if not isinstance(item := parser.parse(fields, size, reader), str):
                    part.docs.append(item)
                    if isinstance(item.content, MediaFile) and isinstance(item.content.content, str):
                        size = max(size, item.size)  # A path weighs more in a window than in its table.
                if not isinstance(fields, str):
                    self._note_values(fields)
                part.records, part.read = part.records + 1, part.read + size + RECORD_BYTES
                if part.read >= limit:
                    part.covered = piece.size * min(1.0, reader.progress())
                    return part
        part.covered, part.is_whole = piece.size, True
        return part

    def _note_values(self, fields: Fields) -> None:
        self._columns = self._columns or list(fields)
        for name in self._labels:
            has_room = len(self.values.get(name, ())) < _SHOWN_VALUES
            if has_room and (value := value_of(fields, name)) is not MISSING:
                self.values.setdefault(name, {})[as_text(value)[:40]] = None

    def extrapolate(self, amount: Callable[[PieceProfile], float]) -> float:
        """From an amount in each piece's start to that in the whole source."""
        scale = self.size / (sum(part.piece.size for part in self.pieces) or 1)
        total = 0.0
        for part in self.pieces:
            total += scale * part.piece.size / part.covered * amount(part) if part.covered else 0
        return total


class Amounts(NamedTuple):
    docs: float = 0
    sequences: float = 0
    tokens: float = 0
    rows: float = 0
    json_bytes: float = 0

    def volume(self, exact: bool, fraction: float = 1) -> Volume:
        _, sequences, tokens, rows, json_bytes = (round(amount * fraction) for amount in self)
        return Volume(sequences=sequences, tokens=tokens, rows=rows, json_bytes=json_bytes, exact=exact)


def measure(samples: Iterable[Sample], selection: RowSelection) -> Amounts:
    sequences = tokens = rows = json_bytes = 0
    for sample in samples:
        sequences, tokens = sequences + 1, tokens + sample.length
        # Only the hooks know the positions of an image or a clip, and they are planned later.
        rows += (
            selection.count(sample)
            if not sample.media
            else sample.length
            if selection.grows_with_length
            else 1
        )
        json_bytes += len(json.dumps(sample.json, separators=(",", ":")))
    return Amounts(0, sequences, tokens, rows, json_bytes)


def estimate_source(
    job: Job, profile: SourceProfile, kind: Kind, plan: TokenPlan | None, tokenizer: Tokenizer | None
) -> Amounts:
    if not profile.docs:
        return Amounts()
    one_a_document = plan is None or plan.mode == "truncate"
    cap = plan.length * _BYTES_A_TOKEN if plan and one_a_document else math.inf
    length_matters = plan is not None and one_a_document and plan.overflow in ("drop", "error")
    chosen = _representatives(profile.docs, shorten=not length_matters)
    start, counts = LanePosition(), RunningCounts()
    entries = (LaneEntry(start.window, number, False, doc) for number, doc in enumerate(chosen))
    builder = SequenceBuilder(job, Budget(), start, counts)
    selection = JobRows.of(job).main
    some = measure(builder.samples(tokenised(entries, job, kind, tokenizer), plan), selection)
    # Tokens go with bytes far more steadily than with documents, so the larger sample sets the scale.
    size = profile.extrapolate(lambda part: sum(min(doc.size, cap) for doc in part.docs))
    by_size = size / max(1, sum(min(doc.size, cap) for doc in chosen))
    by_count = profile.extrapolate(lambda part: len(part.docs)) / len(chosen)
    by_sequence = by_count if one_a_document else by_size
    return Amounts(
        docs=counts.finished_docs * by_count,
        sequences=some.sequences * by_sequence,
        tokens=some.tokens * by_size,
        rows=some.rows * (by_size if selection.grows_with_length else by_sequence),
        json_bytes=some.json_bytes * by_sequence,
    )


def estimate_media(profile: SourceProfile, decoder: MediaDecoder) -> Amounts:
    """From the headers of a few sound files. Images are all alike, and none is opened."""
    if not profile.docs:
        return Amounts()
    docs = sorted(profile.docs, key=lambda doc: doc.content.size)
    count = min(len(docs), _FEWEST_DOCS)
    chosen = [docs[(2 * number + 1) * len(docs) // (2 * count)] for number in range(count)]
    start, counts = LanePosition(), RunningCounts()
    entries = (LaneEntry(start.window, number, False, doc) for number, doc in enumerate(chosen))
    samples = MediaBuilder(decoder, Budget(), start, counts).media(entries)
    some = measure(samples, JobRows.of(decoder.job).main)._replace(docs=counts.finished_docs)
    if is_listed(source := decoder.files.source):
        seen = sum(part.records for part in profile.pieces)
        total = sum(file.count for file in source.files) * len(docs) / seen
    else:
        total = profile.extrapolate(lambda part: len(part.docs))
    return Amounts(*(amount * total / count for amount in some))


def _representatives(docs: list[Document], shorten: bool) -> list[Document]:
    """Evenly spaced in order of size, which matches the spread of sizes better than a random choice."""
    size = sum(min(doc.size, _LONGEST_TEXT) for doc in docs)
    count = min(len(docs), max(_FEWEST_DOCS, len(docs) * TOKENISED_BYTES // max(1, size)))
    order = sorted(range(len(docs)), key=lambda index: docs[index].size)
    chosen = [
        docs[index] for index in sorted(order[(2 * i + 1) * len(docs) // (2 * count)] for i in range(count))
    ]
    return [_shortened(doc) for doc in chosen] if shorten else chosen


def _shortened(doc: Document) -> Document:
    if not isinstance(doc.content, str) or len(doc.content) <= _LONGEST_TEXT:
        return doc
    size = doc.size * _LONGEST_TEXT // len(doc.content)
    return doc.with_content(doc.content[:_LONGEST_TEXT], size)
