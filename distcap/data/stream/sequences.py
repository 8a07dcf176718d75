"""Builds a lane's samples from its tokenised documents, by packing, chunking or truncating them."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from distcap.data.stream.documents import Document, LaneEntry
from distcap.data.stream.state import Budget, LanePosition, ReplayPosition, RunningCounts
from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import TokenPlan
from distcap.format.row_selection import Flags, runs_of
from distcap.format.shard.responses import Responses
from distcap.format.shard.sample import DocSpan, Sample, SampleJson, gzip_ratio, origin_among
from distcap.job.schema import Job

_Documents = Iterator[tuple[LaneEntry, Document]]
_Sequence = tuple[NDArray[np.int32], list[tuple[Document, DocSpan]]]
"""Tokens, and the part of each document among them."""


class SequenceBuilder:
    """One pass over one split of a lane. At each sample, `position` is where the later ones follow from."""

    def __init__(self, job: Job, budget: Budget, position: LanePosition, counts: RunningCounts) -> None:
        self._job, self._budget, self._counts = job, budget, counts
        self.position = position

    def samples(self, entries: Iterator[LaneEntry], plan: TokenPlan | None) -> Iterator[Sample]:
        """Without a plan of tokens, each document is an array, and a sample as it is."""
        documents = self._documents(entries)
        if plan is None:
            yield from self._arrays(documents)
            return
        mode = {"pack": self._pack, "chunk": self._chunk, "truncate": self._truncate}[plan.mode]
        maker = SampleMaker(self._job, plan, self._counts)
        plan = plan.model_copy(update={"length": plan.length - self._job.new_tokens})
        wanted = maker.rows.marks
        indivisible = {rows.mark for rows in maker.required if rows.columns and plan.mode != "pack"}
        # Under max_docs, an earlier budget may have ended the lane in the middle of a sequence.
        stored = self._counts.tokens % plan.length if plan.mode == "pack" else 0
        ordinal = self._counts.spare_ordinal() if stored else None
        for tokens, parts in mode(documents, plan):
            if stored:
                tokens = self._rest(tokens, parts, stored, plan)
            source_bytes = 0
            for doc, span in parts:
                first, stop = span["offset"], span["offset"] + span["end"] - span["start"]
                # Bytes are apportioned by tokens, so that a document's parts add up to the whole.
                source_bytes += doc.size * stop // len(doc.content) - doc.size * first // len(doc.content)
            json: SampleJson = {"docs": [span for _, span in parts]}
            marks = {mark: _flags(mark, len(tokens), parts, whole=mark in indivisible) for mark in wanted}
            if sample := maker.sample(tokens, json, marks, source_bytes, self.position, ordinal):
                yield sample
            if self._budget.is_spent(self._counts):
                return
            stored, ordinal = 0, None

    def _rest(
        self, tokens: NDArray[np.int32], parts: list[tuple[Document, DocSpan]], stored: int, plan: TokenPlan
    ) -> NDArray[np.int32]:
        """What follows a packed sequence's first tokens, as a sequence of its own."""
        if plan.prefix and tokens[stored] != plan.prefix[0]:
            stored -= 1
            tokens[stored] = plan.prefix[0]
            self._counts.repeat_tokens(1)
        for _, span in parts:
            span["start"], span["end"] = span["start"] - stored, span["end"] - stored
        return tokens[stored:].copy()

    def _documents(self, entries: Iterator[LaneEntry]) -> _Documents:
        while not self._budget.is_spent(self._counts):
            entry = next(entries, None)
            if entry is None:
                self.position = self.position._replace(at_end=True)
                return
            if isinstance(entry.item, str):
                self._counts.drop(entry.item)
                self.position = entry.after(self.position.separator_due)
            else:
                yield entry, entry.item

    def _arrays(self, documents: _Documents) -> Iterator[Sample]:
        for entry, doc in documents:
            self.position = entry.after()
            length = max(doc.content.shape, default=1)
            ordinal = self._counts.add_array(length, doc.size)
            json: SampleJson = {"docs": [doc.span(0, 0, length)]}
            yield Sample(ordinal, doc.content, json, cursor=self._counts.cursor(self.position))

    def _pack(self, documents: _Documents, plan: TokenPlan) -> Iterator[_Sequence]:
        length, separator, bos = plan.length, plan.separator, plan.prefix[0] if plan.prefix else None
        tokens, filled, parts = np.empty(length, np.int32), self._counts.tokens % length, []
        for entry, doc in documents:
            ids = doc.content
            while True:
                offset = self.position.offset
                separate = self.position.separator_due and ids[0] != separator
                if filled == 0 and bos is not None and (separator if separate else ids[offset]) != bos:
                    tokens[0], filled = bos, 1
                if separate and separator is not None:
                    tokens[filled], filled = separator, filled + 1
                if count := min(length - filled, len(ids) - offset):
                    tokens[filled : filled + count] = ids[offset : offset + count]
                    parts.append((doc, doc.span(offset, filled, filled + count)))
                    filled += count
                if is_finished := offset + count == len(ids):
                    self.position = entry.after(separator is not None and bool(ids[-1] != separator))
                    self._counts.finish_docs()
                else:
                    self.position = entry.at(offset + count)
                if filled == length:
                    yield tokens, parts
                    tokens, filled, parts = np.empty(length, np.int32), 0, []
                if is_finished:
                    break
        if parts:
            yield tokens[:filled].copy(), parts

    def _chunk(self, documents: _Documents, plan: TokenPlan) -> Iterator[_Sequence]:
        for entry, doc in documents:
            offset = self.position.offset
            while offset < len(doc.content):
                tokens, span, offset = _with_specials(doc, plan, offset)
                is_kept = len(tokens) >= self._job.tokens.min_length
                self.position = entry.at(offset) if offset < len(doc.content) else entry.after()
                if offset == len(doc.content) and (is_kept or span["offset"] > 0):
                    self._counts.finish_docs()
                if is_kept:
                    yield tokens, [(doc, span)]
                else:
                    self._counts.drop("short")

    def _truncate(self, documents: _Documents, plan: TokenPlan) -> Iterator[_Sequence]:
        for entry, doc in documents:
            self.position = entry.after()
            ids = doc.content
            tokens, span, used = _with_specials(doc, plan, 0)
            if used == len(ids):
                if len(tokens) < self._job.tokens.min_length:
                    self._counts.drop("short")
                    continue
            elif plan.overflow == "drop":
                self._counts.drop("too_long")
                continue
            elif plan.overflow == "error":
                raise DistcapError(
                    f"{doc.origin()}: its {len(ids):,} tokens do not fit a sequence of {plan.length:,}. "
                    "Raise tokens.length, or set tokens.overflow to keep_end, keep_start or drop."
                )
            elif plan.overflow == "keep_end":
                suffix = 0 if ids[-len(plan.suffix) :].tolist() == plan.suffix else len(plan.suffix)
                room = plan.length - len(plan.prefix) - suffix
                tokens, span, _ = _with_specials(doc, plan, len(ids) - room)
            self._counts.finish_docs(truncated=used < len(ids))
            yield tokens, [(doc, span)]


def _flags(mark: str, length: int, parts: list[tuple[Document, DocSpan]], *, whole: bool) -> Flags:
    """A sequence's marked tokens. With `whole`, none where a cut leaves only a part of them."""
    flags = np.zeros(length, bool)
    for doc, span in parts:
        marked = doc.marks[mark][span["offset"] : span["offset"] + span["end"] - span["start"]]
        if not whole or marked.sum() == doc.marks[mark].sum():
            flags[span["start"] : span["end"]] = marked
    return flags


def _with_specials(doc: Document, plan: TokenPlan, offset: int) -> tuple[NDArray[np.int32], DocSpan, int]:
    """What fits from an offset, between the special tokens that the document lacks; and the next offset."""
    rest, prefix, suffix = doc.content[offset:], plan.prefix, plan.suffix
    if prefix and rest[: len(prefix)].tolist() == prefix:
        prefix = []
    if suffix and len(prefix) + len(rest) <= plan.length and rest[-len(suffix) :].tolist() == suffix:
        suffix = []
    body = rest[: plan.length - len(prefix) - len(suffix)]
    start, end = len(prefix), len(prefix) + len(body)
    tokens = np.empty(end + len(suffix), np.int32)
    tokens[start:end] = body
    if prefix or suffix:
        tokens[:start], tokens[end:] = prefix, suffix
    return tokens, doc.span(offset, start, end), offset + len(body)


class SampleMaker:
    """Counts a sequence, whether built here or replayed, and gives it its ordinal, positions and cursor."""

    def __init__(self, job: Job, plan: TokenPlan, counts: RunningCounts) -> None:
        self.rows = JobRows.of(job)
        self.required, self._stores_marks = {*self.rows.captured, *self.rows.edited}, self.rows.stores_marks
        self._new_tokens, self._responses = job.new_tokens, Responses(self.rows.default, plan.special_ids)
        self._wants_gzip_ratio, self._counts = job.tokens.gzip_ratio, counts
        self._is_special = np.zeros(plan.vocab_size, bool)
        self._is_special[plan.special_ids] = True

    def sample(
        self,
        tokens: NDArray[np.int32],
        json: SampleJson,
        marks: Mapping[str, Flags],
        source_bytes: int,
        after: LanePosition | ReplayPosition,
        ordinal: int | None = None,
    ) -> Sample | None:
        """None for a sequence that has no position to store. It still takes its ordinal and its budget."""
        ordinal = self._counts.add_sequence(len(tokens) + self._new_tokens, ordinal)
        try:
            special = self._is_special.take(tokens)
        except IndexError:
            origin = origin_among(json["docs"], ordinal, int(tokens.argmax()))
            raise DistcapError(
                f"{origin}: token {tokens.max()} is outside the model's vocabulary "
                f"(0 to {len(self._is_special) - 1}). Remove it, or use another model."
            ) from None
        marked = json
        if marks:
            runs = {mark: runs_of(flags) for mark, flags in marks.items()}
            marked = json | {"marks": json.get("marks", {}) | runs}
        sample = Sample(ordinal, tokens, marked, special)
        shortest = self._responses.shortest(sample) if self._new_tokens else sample
        if not all(rows.is_every_token or len(rows.choose(shortest)) for rows in self.required):
            self._counts.drop("no_positions")
            return None
        positions = self.rows.default.choose(sample) if self.rows.default.stores_positions else None
        json = marked if self._stores_marks else json
        if self._wants_gzip_ratio:
            json["gzip_ratio"] = gzip_ratio(tokens)
        # A response stands for no bytes of the source, so bits per byte would mean nothing.
        self._counts.add_sample(json["docs"], 0 if self._new_tokens else source_bytes)
        sample = Sample(ordinal, tokens, json, special, positions, self._counts.cursor(after))
        return self._responses.stand_in(sample, self._new_tokens) if self._new_tokens else sample
