"""Where a hook's positions lie in an image or a clip of sound."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from distcap.format.records import Natural, OutputRecord

_Count = Annotated[int, Field(ge=1, le=2**26)]


class Frames(OutputRecord):
    """A clip of `n` samples has `(n + offset) // stride` frames that are not padding."""

    rate: _Count
    """Samples a second."""
    stride: _Count
    offset: int

    def count(self, seconds: float) -> int:
        return max(0, (round(seconds * self.rate) + self.offset) // self.stride)


class Geometry(OutputRecord):
    """`seconds` is always the clip's length, and None for an image."""

    length: _Count | None
    """The positions of each sample, padding included. None where the clip's length decides."""
    special: Natural = 0
    """Class and register tokens, which come before the patches."""
    grid: tuple[_Count, _Count] | None = None
    """The height and width of the patches, or of a convolution's map. They lie row by row."""
    frames: Frames | None = None
    channels_first: bool = False
    """In the model's tensor. Rows are stored a position each in any case."""
    input: tuple[_Count, ...] | None = None
    """The shape of what the processor gives the model. None for a waveform, whose length varies."""

    def unpadded(self, seconds: float | None) -> int:
        if self.frames is None or seconds is None:
            return self.length or 0
        count = self.frames.count(seconds)
        return min(count, self.length or count)

    def special_at(self, seconds: float | None) -> NDArray[np.bool_]:
        """For each position, whether it is a class token, a register or padding."""
        end = self.unpadded(seconds)
        positions = np.arange(self.length or end)
        return (positions < self.special) | (positions >= end)

    def place(self, position: int) -> tuple[int, int] | None:
        """Its row and column in the grid."""
        if self.grid is None or position < self.special:
            return None
        return divmod(position - self.special, self.grid[1])

    def time(self, position: int) -> float | None:
        """Seconds from the clip's start."""
        return None if self.frames is None else position * self.frames.stride / self.frames.rate
