"""Feeds a batch of growing sequences to the model, which computes each token once where it has a cache."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capture.inputs.layout import upload
from distcap.model.sites.points import output_tensors

Way = Literal["padded", "equal", "uncached"]
"""A batch has prompts of any lengths; those of one length; or those, with a whole pass for each token."""

Around = Callable[[slice], AbstractContextManager[object]]
"""What is on the model during a pass over these columns."""

_FEWEST_COLUMNS = 16
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Steps:
    """`[sequences, columns]`, with prompts padded on the left, so that all responses start in one column."""

    def __init__(
        self, hooked: HookedModel, prompts: Sequence[NDArray[Any]], new_tokens: int, way: Way
    ) -> None:
        self._hooked, self._way = hooked, way
        self.end = max(map(len, prompts))
        """The first column that has no tokens yet."""
        self.starts = np.array([self.end - len(prompt) for prompt in prompts])
        # Padding repeats a sequence's first token, so that a penalty on repeats meets no other.
        self.tokens = np.stack(
            [np.pad(p.astype(np.int64), (self.end - len(p), new_tokens), "edge") for p in prompts]
        )
        model = next(part for part in hooked.model.modules() if isinstance(part, PreTrainedModel))
        self._takes = inspect.signature(model.forward).parameters
        self._cache: dict[str, Any] = {}
        """As the model returned it, under the name that it takes it by."""
        self._cached = 0

    def logits(self, around: Around = lambda _: nullcontext(), columns: int | None = None) -> Tensor:
        """`[sequences, vocabulary]` for the next token. Long prompts go in a few `columns` at a time."""
        if self._way == "uncached":
            self.forget()
        if self._way != "padded" or len(self.tokens) == 1:
            columns = self.end
        columns = columns or max(self._hooked.batch_tokens // len(self.tokens), _FEWEST_COLUMNS)
        for start in range(self._cached, self.end, columns):
            fed = slice(start, min(start + columns, self.end))
            with around(fed):
                output = self._hooked.model(**self._inputs(fed))
            self._cache = {name: cache for name, cache in output.items() if name in _CACHE_NAMES}
            self._cached = fed.stop
        return output_tensors(output)[0][:, -1]

    def append(self, tokens: Sequence[int]) -> None:
        self.tokens[:, self.end] = tokens
        self.end += 1

    def keep(self, rows: list[int]) -> None:
        self.tokens, self.starts = self.tokens[rows], self.starts[rows]
        for cache in self._cache.values():
            cache.reorder_cache(torch.tensor(rows, device=self._hooked.device))

    def forget(self) -> None:
        self._cache, self._cached = {}, 0

    def _inputs(self, fed: slice) -> dict[str, Any]:
        positions = np.arange(fed.stop) - self.starts[:, None]
        arrays = {"input_ids": self.tokens[:, fed]}
        if self._way == "padded":
            arrays["attention_mask"] = positions >= 0
            if "position_ids" in self._takes:
                arrays["position_ids"] = positions[:, fed].clip(0)
        inputs: dict[str, Any] = {
            name: upload(torch.tensor(array, dtype=torch.long), self._hooked.device)
            for name, array in arrays.items()
        }
        if "logits_to_keep" in self._takes:
            inputs["logits_to_keep"] = 1
        return inputs | self._cache | {"use_cache": self._way != "uncached", "return_dict": True}
