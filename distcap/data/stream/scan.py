"""Assigns a source's records to lanes by a hash of each, so that any start of a lane is a uniform sample.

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
from distcap.data.stream.documents import Document, DropReason, LaneEntry, RecordParser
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
            self._pass = self._scan(self._likely_after(lane)[: max(1, _PASS_BYTES // self._plan.window)])
        held = self._pass
        places = np.frombuffer(held.places[lane], np.uint64).reshape(-1, 3)
        order = np.argsort(places[:, 0])
        for number in range(start.entry, len(order)):
            _, offset, size = places[order[number]].tolist()
            item = pickle.loads(os.pread(held.file.fileno(), size, offset))
            item = item if isinstance(item, str) else Document(*item)
            yield LaneEntry(start.window, number, number == len(order) - 1, item)

    def in_source_order(self, lanes: Sequence[int]) -> Iterator[tuple[int, int, Document | DropReason]]:
        """These lanes' records, each after its lane and its hash."""
        plan, wanted, count = self._plan, set(lanes), len(self._plan.lanes)
        parser = RecordParser(self._job, plan.kind, plan.column, plan.tokens)
        for index, file in enumerate(plan.source.files):
            reader = open_piece(self._files, Piece(index, file.size), parser.options)
            with contextlib.closing(reader.file):
                for (fields, size), key in zip(reader.records(), self._hashes(index), strict=False):
                    if (lane := key % count) in wanted:
                        yield lane, key, parser.parse(fields, size, reader)

    def _likely_after(self, lane: int) -> Sequence[int]:
        """A lane that was not expected is making up for others, as the rest of its wave may have to."""
        lanes, upcoming = self._plan.lanes, self._upcoming
        expected = upcoming[upcoming.index(lane) :] if lane in upcoming else []
        return expected or [
            lane,
            *(n for n, of in enumerate(lanes) if of.wave == lanes[lane].wave and n != lane),
        ]

    def _scan(self, lanes: Sequence[int]) -> _Pass:
        try:
            found, offset = _Pass(lanes), 0
            for lane, key, item in self.in_source_order(lanes):
                size = found.file.write(pickle.dumps(item if isinstance(item, str) else _fields(item)))
                found.places[lane].extend((key, offset, size))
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
