"""A hook's rows through its SAE, a piece at a time: a whole batch's latents would take gigabytes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from distcap.format.plan.hooks import HookRecord
from distcap.format.row_selection import Reduction
from distcap.model.capture.inputs.adapter import HookRows, InputBatch
from distcap.model.sae.autoencoder import Autoencoder, Strongest, strongest_of
from distcap.model.sae.encoders import encoder_bytes


class LatentHooks:
    def __init__(self, saes: dict[str, Autoencoder], records: Mapping[str, HookRecord]) -> None:
        self._saes, self._records, self._is_bypassed = saes, records, False
        self.nbytes = encoder_bytes(saes)

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Meanwhile the hooks give their SAEs' input, for comparing two ways of running the model."""
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = False

    def rows(self, name: str, tensor: Tensor, batch: InputBatch) -> HookRows:
        record = self._records[name]
        sae, k = self._saes[str(record.sae)], record.layout[0].columns
        if self._is_bypassed:
            return batch.rows(name, tensor, sae.width)
        rows, counts = batch.before_pooling(name, tensor, sae.width)
        pieces = (piece.to(sae.encoder) for piece in rows.split(sae.rows_at_once))
        if batch.pool is None:
            parts = [sae.strongest(piece, k) for piece in pieces]
        else:
            parts = list(_pooled(map(sae.encode, pieces), counts, batch.pool, k))
        values, ids, active = map(torch.cat, zip(*parts, strict=True))
        return HookRows(values, ids=ids, active=active)


def _pooled(pieces: Iterator[Tensor], counts: Sequence[int], pool: Reduction, k: int) -> Iterator[Strongest]:
    """For each sample. It pools latents and not their input: an SAE has never seen a pooled row."""
    piece = next(pieces)
    for count in counts:
        total, left = piece.new_zeros(1, piece.shape[1]), count
        while left:
            piece = piece if len(piece) else next(pieces)
            taken, piece = piece[:left], piece[left:]
            # No latent is negative, so a maximum can start from 0 too.
            total = total + taken.sum(0) if pool == "mean" else total.maximum(taken.amax(0))
            left -= len(taken)
        yield strongest_of(total / max(count, 1) if pool == "mean" else total, k)
