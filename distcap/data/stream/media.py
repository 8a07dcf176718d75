"""Builds a lane's samples of images or sound without decoding them, so that every rank cuts it alike.

An image's file is not even opened, and of a sound file only the header is read. Each sample brings the
function that decodes it, which only the rank that stores it calls.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.reader import Malformed, warn_once
from distcap.data.sources.files import RangeFile
from distcap.data.sources.listed_files import ListedFile
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.cells.media import MediaFile
from distcap.data.stream.documents import Document, DropReason, LaneEntry, bad_row
from distcap.data.stream.processors import STEPS_A_SECOND, Processor
from distcap.data.stream.sequences import SequenceBuilder
from distcap.data.stream.state import Budget, LanePosition, RunningCounts
from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.format.plan.data_plan import MediaPlan
from distcap.format.shard.sample import DocSpan, Media, Sample
from distcap.job.quantities import format_size
from distcap.job.schema import Job
from distcap.storage.background import map_ahead

Place = Callable[[Sample], Sample | None]
"""Gives a sample its positions; None if a hook finds none in it."""

_HEADERS_AT_ONCE = 16
_SHORTEST_SECONDS = 0.025  # What one frame of wav2vec2 takes.
_NAMED_SKIPS = 20


class MediaDecoder:
    """Reads and decodes a source's files. Any thread may call it."""

    def __init__(self, job: Job, plan: MediaPlan, files: SourceFiles) -> None:
        require_extra(*(("audio", "reading sound") if plan.rate else ("images", "reading images")))
        self.job, self.plan, self.files = job, plan, files
        self.processor = Processor(plan)
        self._skips = 0
        # No sound file is ever read whole, so the default limit has no memory to protect.
        self._limits_sound = "max_doc_bytes" in job.data.model_dump(exclude_defaults=True)

    def image(self, file: MediaFile) -> Any:
        from distcap.data.formats.media.images import decode_image

        with file.opened(self.files) as opened:
            if isinstance(opened, bytes):
                return decode_image(opened)
            self._check_size(opened)
            return decode_image(opened.read(0, opened.size))

    def with_length(self, entry: LaneEntry) -> LaneEntry:
        """A sound file's entry, whose content becomes the file and its samples at the model's rate."""
        from distcap.data.formats.media.sound import sound_length

        if isinstance(doc := entry.item, str):
            return entry
        try:
            with doc.content.opened(self.files) as opened:
                if not isinstance(opened, bytes) and self._limits_sound:
                    self._check_size(opened)
                length = sound_length(opened, self.plan.rate)
        except Malformed as problem:
            return replace(entry, item=self._bad(doc, problem))
        is_empty = length < _SHORTEST_SECONDS * self.plan.rate
        return replace(entry, item="empty" if is_empty else doc.with_content((doc.content, length), doc.size))

    def decode(self, doc: Document, file: MediaFile, stretch: range | None, sample: Sample) -> Sample | None:
        span = sample.json["docs"][0].copy()
        try:
            if stretch is None:
                item = self.image(file)
                span["width"], span["height"] = item.size
            else:
                item = self._sound(file, stretch)
        except Malformed as problem:
            self._bad(
                doc, problem, "" if self.job.data.budget is None else " It uses up its part of the budget."
            )
            return None
        assert sample.media is not None
        json = sample.json.copy()
        json["docs"] = [span]
        return replace(
            sample, input=self.processor(item), json=json, media=sample.media._replace(decode=None)
        )

    def origin(self, doc: Document) -> str:
        file = doc.content if isinstance(doc.content, MediaFile) else doc.content[0]
        if isinstance(listed := file.content, ListedFile):
            return self.files.source.folders[listed.folder] + listed.name
        return f"{doc.origin()} ({file.path[:200]})" if file.path else doc.origin()

    def _sound(self, file: MediaFile, stretch: range) -> NDArray[np.float32]:
        from distcap.data.formats.media.sound import decode_sound

        with file.opened(self.files) as opened:
            return decode_sound(opened, self.plan.rate, stretch.start, len(stretch))

    def _check_size(self, file: RangeFile) -> None:
        if file.size > (limit := self.job.data.max_doc_bytes):
            raise Malformed(f"larger than data.max_doc_bytes ({format_size(limit)})")

    def _bad(self, doc: Document, problem: Malformed, note: str = "") -> DropReason:
        reason = bad_row(self.origin(doc), problem, self.job)
        self._skips += 1
        if self._skips <= _NAMED_SKIPS:
            more = " Further ones are only counted." if self._skips == _NAMED_SKIPS else ""
            warn_once(f"skipping {self.origin(doc)}: {problem}.{note}{more}")
        return reason


class MediaBuilder(SequenceBuilder):
    def __init__(
        self,
        decoder: MediaDecoder,
        budget: Budget,
        position: LanePosition,
        counts: RunningCounts,
        place: Place | None = None,
    ) -> None:
        super().__init__(decoder.job, budget, position, counts)
        self._decoder, self._plan, self._place = decoder, decoder.plan, place

    def media(self, entries: Iterator[LaneEntry]) -> Iterator[Sample]:
        for sample in self._clips(entries) if self._plan.rate else self._images(entries):
            if sample is not None:
                yield sample
            if self._budget.is_spent(self._counts):
                return

    def _images(self, entries: Iterator[LaneEntry]) -> Iterator[Sample | None]:
        for entry, doc in self._documents(entries):
            self.position, file = entry.after(), doc.content
            self._counts.finish_docs()
            yield self._sample(doc, file, doc.span(0, 0, self._plan.length), file.digest(), file.size, None)

    def _clips(self, entries: Iterator[LaneEntry]) -> Iterator[Sample | None]:
        rate, step = self._plan.rate, self._plan.rate // STEPS_A_SECOND
        for entry, doc in self._documents(map_ahead(self._decoder.with_length, entries, _HEADERS_AT_ONCE)):
            file, length = doc.content
            stretches = self._chunks if self._plan.mode == "chunk" else self._truncated
            digest = file.digest()
            for stretch in stretches(entry, doc, length):
                span = doc.span(stretch.start // step, 0, -(-len(stretch) // step))
                span["start_seconds"], span["seconds"] = stretch.start / rate, len(stretch) / rate
                size = file.size * stretch.stop // length - file.size * stretch.start // length
                yield self._sample(doc, file, span, digest + repr(stretch).encode(), size, stretch)

    def _is_short(self, stretch: range) -> bool:
        rate = self._plan.rate
        steps = -(-len(stretch) // (rate // STEPS_A_SECOND))
        return steps < self._job.tokens.min_length or len(stretch) < _SHORTEST_SECONDS * rate

    def _chunks(self, entry: LaneEntry, doc: Document, length: int) -> Iterator[range]:
        step = self._plan.rate // STEPS_A_SECOND
        for start in range(self.position.offset * step, length, self._plan.length * step):
            stretch = range(start, min(length, start + self._plan.length * step))
            self.position = entry.at(stretch.stop // step) if stretch.stop < length else entry.after()
            if stretch.stop == length and (start or not self._is_short(stretch)):
                self._counts.finish_docs()
            if self._is_short(stretch):
                self._counts.drop("short")
            else:
                yield stretch

    def _truncated(self, entry: LaneEntry, doc: Document, length: int) -> Iterator[range]:
        plan, self.position = self._plan, entry.after()
        most = plan.length * (plan.rate // STEPS_A_SECOND)
        if length > most and plan.overflow == "error":
            raise DistcapError(
                f"{self._decoder.origin(doc)}: its {length / plan.rate:.1f} seconds do not fit a clip of "
                f"{most / plan.rate:g}. Set tokens.mode=chunk, or tokens.overflow to keep_start, keep_end or "
                f"drop{'' if plan.window else ', or raise tokens.length'}."
            )
        stretch = range(length)[-most:] if plan.overflow == "keep_end" else range(length)[:most]
        if length > most and plan.overflow == "drop":
            self._counts.drop("too_long")
        elif self._is_short(stretch):
            self._counts.drop("short")
        else:
            self._counts.finish_docs(truncated=length > most)
            yield stretch

    def _sample(
        self, doc: Document, file: MediaFile, span: DocSpan, digest: bytes, size: int, stretch: range | None
    ) -> Sample | None:
        if isinstance(file.content, ListedFile):
            span["file"], span["row"] = file.content.name, 0
        elif file.path:
            span["path"] = file.path
        media = Media(
            tokens=span["end"],
            identity=np.frombuffer(digest, np.uint8),
            source_bytes=size,
            begins_a_document=self._plan.mode == "truncate" or not span["offset"],
            is_remote=file.is_remote(self._decoder.files),
            decode=partial(self._decoder.decode, doc, file, stretch),
        )
        # Its share of the bytes that wait in memory, which bounds a shard too.
        held = (
            np.frombuffer(file.content, np.uint8)[:size] if isinstance(file.content, bytes) else np.empty(0)
        )
        sample = Sample(self._counts.add_sequence(media.tokens), held, {"docs": [span]}, media=media)
        if (placed := self._place(sample) if self._place else sample) is None:
            self._counts.drop("no_positions")
            return None
        self._counts.add_sample([span], size)
        return replace(placed, cursor=self._counts.cursor(self.position))
