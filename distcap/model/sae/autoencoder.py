"""The one sparse autoencoder that every supported file format is read into."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from distcap.model.sae.provenance import Provenance

Scaling = Literal["none", "constant_norm_rescale", "layer_norm"]
"""How each row is normalised on its way in, and restored on its way out. The names are SAELens's."""

_MOST_LATENTS = 2**25  # At once: 134 MB. A whole batch through a million latents would not fit any GPU.
_LAYER_NORM_EPSILON = 1e-5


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

    def forward(self, rows: Tensor) -> Tensor:
        pieces = rows.split(max(1, _MOST_LATENTS // self.latents))
        return torch.cat([self._centred(piece) for piece in pieces])

    def _centred(self, rows: Tensor) -> Tensor:
        if not self.provenance.centred:
            return self._scaled(rows)
        mean = rows.mean(-1, keepdim=True)
        return self._scaled(rows - mean) + mean

    def _scaled(self, rows: Tensor) -> Tensor:
        if self.scaling == "layer_norm":
            mean, std = rows.mean(-1, keepdim=True), rows.std(-1, keepdim=True)
            return self._reconstruct((rows - mean) / (std + _LAYER_NORM_EPSILON)) * std + mean
        if self.scaling == "constant_norm_rescale":
            scale: Tensor = rows.norm(dim=-1, keepdim=True) / self.width**0.5
            scale = scale.masked_fill(scale == 0, 1)
            return self._reconstruct(rows / scale) * scale
        return self._reconstruct(rows)

    def _reconstruct(self, rows: Tensor) -> Tensor:
        if self.subtract_bias:
            rows = rows - self.decoder_bias
        latents = torch.addmm(self.encoder_bias, rows, self.encoder)
        if self.k is not None:
            values, indices = latents.topk(self.k, sorted=False)
            kept = functional.embedding_bag(
                indices, self.decoder, per_sample_weights=values.relu(), mode="sum"
            )
            return kept + self.decoder_bias
        if self.threshold is not None:
            latents = latents * (latents > self.threshold)
        return torch.addmm(self.decoder_bias, latents.relu(), self.decoder)
