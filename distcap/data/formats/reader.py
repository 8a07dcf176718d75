"""What the readers of all formats have in common."""

import functools
import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distcap.data.sources.files import RangeFile
from distcap.format.plan.data_plan import Piece
from distcap.job.keys.data import DataKeys
from distcap.job.quantities import format_size

PLAIN_COLUMN = "text"
"""The column of a format that has none."""
MEDIA_COLUMNS = {"images": "image", "audio": "audio"}
"""Likewise, by `data.kind`."""

Fields = dict[str, Any]
RawRecord = tuple[Fields | str, int]
"""A record's columns, or a phrase that says why it is malformed; and its size in bytes."""
ReadPosition = Sequence[int]
"""`[row, at, line]`: the next record's number, and what the format needs to find it."""

START: ReadPosition = (0, 0, 0)


class Malformed(Exception):
    """One record cannot be used. The message is a phrase that follows the record's file and line."""


@functools.lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    """A file is opened many times: to plan, and for each of its pieces."""
    logging.getLogger(__name__).warning("%s", message)


@dataclass(frozen=True)
class ReadOptions:
    data: DataKeys
    seed: int
    needed: tuple[str, ...] = ()
    """The source's columns that the document is made of. Empty until the plan has chosen them."""
    from_chat_keys: bool = False
    """`tokens.chat` names those columns, rather than `data.column`."""
    sequence_ids: int = 1024
    """How many of a flat file's ids fill a sequence."""
    optional: tuple[str, ...] = ()
    """Columns that belong to the document where the source has them, such as a mask."""
    verbatim: bool = False
    """A table's cells stay as Arrow gives them, for plans whose `TokenPlan.reading` is 1."""
    marking: tuple[str, ...] = ()
    """The source's columns that say where in a document the job's positions are."""

    @property
    def wanted(self) -> tuple[str, ...]:
        return (*self.needed, *self.marking, *self.data.labels)

    @property
    def too_large(self) -> str:
        return f"larger than data.max_doc_bytes ({format_size(self.data.max_doc_bytes)})"


class PieceReader(ABC):
    """Reads a piece from a position. Once a record is yielded, the attributes describe the place after it."""

    def __init__(
        self, file: RangeFile, piece: Piece, options: ReadOptions, position: ReadPosition = START
    ) -> None:
        self.file = file
        self.piece = piece
        self.options = options
        self.row, self.at, self.line = position
        self._rows = range(0)
        """The piece's rows, numbered from the start of the file, in a format that knows them beforehand."""
        self.byte = 0
        """Where the piece starts in a text file that was split."""
        self.first_line = 0
        """The line on which the last record began, in a format that has lines."""

    @abstractmethod
    def records(self) -> Iterator[RawRecord]: ...

    def progress(self) -> float:
        """About what fraction of the piece has been read."""
        return (self.row - self._rows.start) / max(1, len(self._rows))

    def split(self, size: int) -> list[Piece]:
        """The file as pieces of about this size, where the format can be read from the middle."""
        return [self.piece]

    def position(self) -> ReadPosition:
        return [self.row, self.at, self.line]

    def _even_pieces(self, units: int, size: int) -> list[Piece]:
        parts = max(1, min(units, math.ceil(self.piece.size / size)))
        if parts == 1:
            return [self.piece]
        edges = [units * part // parts for part in range(parts + 1)]
        return [
            Piece(self.piece.file, self.piece.size * (end - start) // units, start, end)
            for start, end in itertools.pairwise(edges)
        ]
