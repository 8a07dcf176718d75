"""The one sparse autoencoder that every supported file format is read into."""

import logging
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from distcap.model.sae.provenance import Provenance

Scaling = Literal["none", "constant_norm_rescale", "layer_norm"]
"""How each row is normalised on its way in, and restored on its way out. The names are SAELens's."""

_MOST_LATENTS = 2**25  # At once: 134 MB. A whole batch through a million latents would not fit any GPU.
_LAYER_NORM_EPSILON = 1e-5

_log = logging.getLogger(__name__)


class Strongest(NamedTuple):
    """Each row's largest latents, largest first. Zeros fill up a row that has too few."""

    values: Tensor
    indices: Tensor
    active: Tensor
    """`[rows]`: how many latents are above zero, whether they are here or not."""


def strongest_of(latents: Tensor, count: int) -> Strongest:
    """It overwrites `latents`, to count them without a second tensor of that size."""
    # topk ranks NaN above every number, so a value that is not finite is always among those kept.
    values, indices = latents.topk(count)
    return Strongest(values, indices, latents.sign_().sum(1).int())


class Autoencoder(nn.Module):
    """`[rows, width]` to its reconstruction. The weights are buffers, so that no optimiser finds them.

    The nonlinearity is a ReLU, after which only latents above `threshold`, or the `k` largest, are kept.
    """

    encoder: Tensor
    encoder_bias: Tensor
    decoder: Tensor
    decoder_bias: Tensor
    threshold: Tensor | None

    def __init__(
        self,
        encoder: Tensor,  # [width, latents]
        encoder_bias: Tensor,
        decoder: Tensor,  # [latents, width]
        decoder_bias: Tensor,
        *,
        subtract_bias: bool,
        provenance: Provenance,
        threshold: Tensor | None = None,
        k: int | None = None,
        scaling: Scaling = "none",
    ) -> None:
        super().__init__()
        self.register_buffer("encoder", encoder)
        self.register_buffer("encoder_bias", encoder_bias)
        self.register_buffer("decoder", decoder)
        self.register_buffer("decoder_bias", decoder_bias)
        self.register_buffer("threshold", threshold)
        self.width, self.latents = encoder.shape
        self.subtract_bias, self.k, self.scaling = subtract_bias, k, scaling
        self.provenance = provenance
        self.rows_at_once = max(1, _MOST_LATENTS // self.latents)

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([self._reconstruct(piece) for piece in rows.split(self.rows_at_once)])

    def encode(self, rows: Tensor) -> Tensor:
        """Dense `[rows, latents]`, for at most `rows_at_once` rows."""
        latents = self._before_activation(self._normalised(rows)[0])
        if self.k is None:
            return self._activated(latents)
        values, indices = latents.topk(self.k, sorted=False)
        return latents.zero_().scatter_(1, indices, values.relu())

    def strongest(self, rows: Tensor, count: int) -> Strongest:
        """For at most `rows_at_once` rows."""
        if self.k is None:
            return strongest_of(self.encode(rows), count)
        values, indices = self._before_activation(self._normalised(rows)[0]).topk(max(count, self.k))
        values.relu_()[:, self.k :] = 0
        return Strongest(values[:, :count], indices[:, :count], values.count_nonzero(1).int())

    def warn_of_other_rows(self, name: str, site: str | None) -> None:
        """If its file suggests that it was trained on other rows than it gets at that site."""
        own = self.provenance
        if site is not None and not own.fits(site):
            _log.warning("%s was trained on %s, and is used at %s", name, own.site, site)
        if own.centred is None and self.scaling != "layer_norm":  # Which centres them in any case.
            _log.warning(
                "%s does not say whether it was trained on rows that TransformerLens had centred, as many "
                "early SAEs were. If it was, the results will be wrong: docs/recipes.md says what to do",
                name,
            )

    def _normalised(self, rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """With the scale and the mean that restore a reconstruction."""
        mean = scale = None
        if self.provenance.centred or self.scaling == "layer_norm":
            mean = rows.mean(-1, keepdim=True)
        centred = rows if mean is None else rows - mean
        if self.scaling == "layer_norm":
            scale = rows.std(-1, keepdim=True)
            return centred / (scale + _LAYER_NORM_EPSILON), scale, mean
        if self.scaling == "constant_norm_rescale":
            norm: Tensor = centred.norm(dim=-1, keepdim=True) / self.width**0.5
            scale = norm.masked_fill(norm == 0, 1)
        return centred if scale is None else centred / scale, scale, mean

    def _before_activation(self, rows: Tensor) -> Tensor:
        return torch.addmm(
            self.encoder_bias, rows - self.decoder_bias if self.subtract_bias else rows, self.encoder
        )

    def _activated(self, latents: Tensor) -> Tensor:
        if self.threshold is not None:
            latents.masked_fill_(latents <= self.threshold, 0)
        return latents.relu_()

    def _reconstruct(self, rows: Tensor) -> Tensor:
        rows, scale, mean = self._normalised(rows)
        latents = self._before_activation(rows)
        if self.k is None:
            rows = torch.addmm(self.decoder_bias, self._activated(latents), self.decoder)
        else:
            values, indices = latents.topk(self.k, sorted=False)
            kept = functional.embedding_bag(
                indices, self.decoder, per_sample_weights=values.relu(), mode="sum"
            )
            rows = kept + self.decoder_bias
        rows = rows if scale is None else rows * scale
        return rows if mean is None else rows + mean
