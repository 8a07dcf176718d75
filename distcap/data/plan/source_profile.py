"""Reads a bounded sample of a source's documents, from all over it, for planning to estimate from."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from distcap.data.formats.columns import MISSING, as_text, no_such_column, value_of
from distcap.data.formats.reader import Fields
from distcap.data.formats.registry import open_piece, split_files
from distcap.data.plan.partition import stratified_order
from distcap.data.sources.listing import shown
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import RECORD_BYTES, Document, RecordParser
from distcap.format.plan.data_plan import Piece
from distcap.job.schema import Job

_PIECES = 16
_SMALLEST_SAMPLE = 1_000_000
_LARGEST_SAMPLE = 16_000_000
_READ_WHOLE_LOCALLY = 8_000_000
_SHOWN_VALUES = 8


@dataclass
class PieceProfile:
    """What the start of one piece holds."""

    piece: Piece
    covered: float = 0
    """The bytes of the file that it took."""
    read: int = 0
    """What they weigh in a shuffle window."""
    docs: list[Document] = field(default_factory=list)
    is_whole: bool = False


class SourceProfile:
    """The starts of pieces: a sixteenth of the source, within bounds, or all of a small one."""

    def __init__(self, job: Job, files: SourceFiles, parser: RecordParser) -> None:
        source, self._labels = files.source, (*job.data.keep, *job.data.where)
        self.size = total = sum(file.size for file in source.files)
        self.pieces: list[PieceProfile] = []
        self.values: dict[str, dict[str, None]] = {}
        """Some values of each column that the job filters by or keeps."""
        self._columns: list[str] = []
        is_local = not source.repository and not any("://" in folder for folder in source.folders)
        is_small = total <= (_READ_WHOLE_LOCALLY if is_local else _SMALLEST_SAMPLE)
        room = _LARGEST_SAMPLE * 2 if is_small else max(_SMALLEST_SAMPLE, min(_LARGEST_SAMPLE, total // 16))
        pieces = split_files(files, total if is_small else total // _PIECES, parser.options)
        limit = room // min(_PIECES, len(pieces))
        for piece in stratified_order(pieces, job.seed):
            self.pieces.append(self._read(files, piece, parser, limit))
            room -= self.pieces[-1].read + RECORD_BYTES
            if room <= 0 or (not is_local and not is_small and len(self.pieces) == _PIECES * 4):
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
                if not isinstance(fields, str):
                    self._note_values(fields)
                part.read += size + RECORD_BYTES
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

    def may_fall_short(self, fraction: float, in_docs: bool) -> bool:
        """Whether some piece yields too little for its part of a budget for this fraction of the source."""
        amounts = [
            (len(part.docs) if in_docs else sum(doc.size for doc in part.docs), part.covered)
            for part in self.pieces
            if part.covered
        ]
        if not amounts or fraction >= 1:
            return False
        mean = sum(amount for amount, _ in amounts) / sum(covered for _, covered in amounts)
        return min(amount / covered for amount, covered in amounts) < fraction * mean
