"""Deals a source's records to lanes by a hash of each, so that any start of a lane is a uniform sample.

That takes a pass over the whole source, in any format. One pass serves many lanes: their documents wait in a
temporary file, and only their places are held in memory.
"""

import contextlib
import dataclasses
import itertools
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Generator, Iterator, Sequence
from operator import attrgetter

import numpy as np

from distcap.data.formats.registry import open_piece
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import Document, LaneEntry, RecordParser
from distcap.data.stream.state import LanePosition
from distcap.errors import FailureError
from distcap.format.plan.data_plan import DataPlan, Piece
from distcap.hashing import hashes
from distcap.job.schema import Job

_PASS_BYTES = 1_000_000_000
_HASHES_AT_ONCE = 1024
_RECORDS_A_FILE = 2**40
_fields = attrgetter(*(field.name for field in dataclasses.fields(Document)))


class _Pass:
    """Some lanes' records, as `(hash, offset, size)` in a file that only this process can open."""

    def __init__(self, lanes: Sequence[int]) -> None:
        self.file = tempfile.TemporaryFile(prefix="distcap-")  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.places = {lane: array("Q") for lane in lanes}


class SourceScanner:
    def __init__(self, job: Job, plan: DataPlan, files: SourceFiles, upcoming: Sequence[int]) -> None:
        """`upcoming` are the lanes that will probably be opened, in order."""
        self._job, self._plan, self._files, self._upcoming = job, plan, files, upcoming
        self._pass: _Pass | None = None

    def entries(self, lane: int, start: LanePosition) -> Generator[LaneEntry, None, None]:
        if start.at_end:
            return
        if self._pass is None or lane not in self._pass.places:
            self._pass = None
            lanes = self._upcoming[self._upcoming.index(lane) :] if lane in self._upcoming else [lane]
            self._pass = self._scan(lanes[: max(1, _PASS_BYTES // self._plan.window)])
        held = self._pass
        places = np.frombuffer(held.places[lane], np.uint64).reshape(-1, 3)
        order = np.argsort(places[:, 0])
        for number in range(start.entry, len(order)):
            _, offset, size = places[order[number]].tolist()
            item = pickle.loads(os.pread(held.file.fileno(), size, offset))
            item = item if isinstance(item, str) else Document(*item)
            yield LaneEntry(start.window, number, number == len(order) - 1, item)

    def _scan(self, lanes: Sequence[int]) -> _Pass:
        plan = self._plan
        parser, count, offset = (
            RecordParser(self._job, plan.kind, plan.column, plan.tokens),
            len(plan.lanes),
            0,
        )
        try:
            found = _Pass(lanes)
            for index, file in enumerate(plan.source.files):
                reader = open_piece(self._files, Piece(index, file.size), parser.options)
                with contextlib.closing(reader.file):
                    for (fields, size), key in zip(reader.records(), self._hashes(index), strict=False):
                        if (places := found.places.get(key % count)) is not None:
                            item = parser.parse(fields, size, reader)
                            size = found.file.write(
                                pickle.dumps(item if isinstance(item, str) else _fields(item))
                            )
                            places.extend((key, offset, size))
                            offset += size
            found.file.flush()
        except OSError as error:
            raise FailureError(
                f"cannot keep the shuffled documents in {tempfile.gettempdir()} ({error.strerror})",
                remedy="Make room for about 1 GB there, or name another folder in TMPDIR.",
            ) from None
        return found

    def _hashes(self, file: int) -> Iterator[int]:
        """All from one stream, in which no number comes twice."""
        for start in itertools.count(file * _RECORDS_A_FILE, _HASHES_AT_ONCE):
            yield from hashes(_HASHES_AT_ONCE, self._job.seed, "records", start=start).tolist()
