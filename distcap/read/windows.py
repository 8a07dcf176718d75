"""`Activations.windows`: each sequence's rows in equal parts, as a map-style dataset."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from distcap.errors import DistcapError
from distcap.read.arguments import checked_index
from distcap.read.decoding import Decoded, RowDecoder
from distcap.read.hooks import StoredHook
from distcap.read.joined import JoinedReader


class WindowDataset(Dataset[Any]):
    """Item `i` is part `i % parts` of sequence `i // parts`. It can be forked or pickled into workers."""

    def __init__(
        self, hook: StoredHook, decoder: RowDecoder, parts: int, transform: Callable[[Decoded], Any] | None
    ) -> None:
        self._decoder, self._parts, self._transform = decoder, parts, transform
        split, name = hook
        if parts > 1 and 0 < split.rows(name) <= split.sequences:
            raise DistcapError(
                f"{split.name} holds one row of {name!r} for each sequence, so parts={parts} would leave "
                "every window empty. Use parts=1, or arrays."
            )
        self._reader = JoinedReader(split, [name])

    def __len__(self) -> int:
        return self._reader.split.sequences * self._parts

    def __getitem__(self, index: int) -> Any:
        sequence, part = divmod(checked_index(len(self), index, "window"), self._parts)
        rows = self._reader.rows_of(sequence)
        size = len(rows) // self._parts
        encoded = self._reader.read(rows.start + part * size + np.arange(size), self._reader.allocate(size))
        window = self._decoder(list(encoded.values()), item_axes=(0, 1))
        return self._transform(window) if self._transform else window
