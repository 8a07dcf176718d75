"""All of a job's selections, from which follow what lanes mark, what they drop, and the default mode."""

from dataclasses import dataclass
from typing import Self

from distcap.format.row_selection import TURN_MARKS, RowSelection
from distcap.job.keys.model import CaptureKeys, HookKeys
from distcap.job.schema import Job


def hook_selection(capture: CaptureKeys, keys: HookKeys) -> RowSelection:
    if keys.positions is None and keys.pool is None:
        return RowSelection(capture.positions, capture.pool)
    positions = capture.positions if keys.positions is None else keys.positions
    pool = keys.pool or (None if keys.positions == "mean" else capture.pool)
    return RowSelection(positions, pool, is_own=True)


@dataclass(frozen=True)
class JobRows:
    default: RowSelection
    captured: tuple[RowSelection, ...]
    """The hooks'. A job that only tokenises has the default."""
    mask: RowSelection | None = None
    edited: tuple[RowSelection, ...] = ()
    generates: bool = False

    @classmethod
    def of(cls, job: Job) -> Self:
        capture = job.capture
        default = RowSelection(capture.positions, capture.pool)
        captured = tuple(hook_selection(capture, keys) for keys in capture.hooks)
        mask = None if capture.mask is None else RowSelection(capture.mask)
        edited = tuple(RowSelection(edit.positions) for edit in job.model.edits) if job.model else ()
        return cls(default, captured or (default,), mask, edited, job.generation is not None)

    @property
    def every(self) -> tuple[RowSelection, ...]:
        return (self.default, *self.captured, *self.edited, *([self.mask] if self.mask else []))

    @property
    def main(self) -> RowSelection:
        """The one whose rows a plan's volumes count."""
        return self.default if self.default in self.captured else self.captured[0]

    @property
    def marks(self) -> dict[str, RowSelection]:
        """What a lane must find in each document's text, with a selection that asks for it."""
        marks = {mark: rows for rows in reversed(self.every) if (mark := rows.mark)}
        if self.generates:
            marks.pop("response", None)
        return dict(sorted(marks.items()))

    @property
    def stores_marks(self) -> bool:
        """`assistant` as it was first released has its marks in the positions alone, and keeps its bytes."""
        only_the_jobs = not any(rows.is_own for rows in self.captured) and not (self.mask or self.edited)
        return not (self.default.fits_format_1 and only_the_jobs and not self.generates)

    @property
    def needs_turns(self) -> RowSelection | None:
        """One that only a chat can serve."""
        return next((rows for mark, rows in self.marks.items() if mark in TURN_MARKS), None)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(column for rows in self.every for column in rows.columns))

    @property
    def stands_alone(self) -> RowSelection | None:
        """One whose rows stand for a document. A mask selects nothing, so it has no say."""
        return next((rows for rows in (*self.captured, *self.edited) if not rows.grows_with_length), None)

    def moved_by(self, overflow: str) -> RowSelection | None:
        """One that this way of cutting a long document would move onto other tokens."""
        for rows in (*self.captured, *self.edited, *([self.mask] if self.mask else [])):
            if {"keep_start": rows.counts_from_the_end, "keep_end": rows.counts_from_the_start}.get(overflow):
                return rows
        return None
