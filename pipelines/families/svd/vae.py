"""Stable Video Diffusion's VAE, whose decoder mixes neighboring frames."""

from typing import Any

import diffusers
from torch import Tensor, nn

from pipelines.models.vaes import PosteriorMean, VaeHalf, VaeModel


class _FrameDecoder(nn.Module):
    """Decodes latents of the shape [rows, frames, channels, height, width]."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, latents: Tensor) -> Tensor:
        rows, frames = latents.shape[:2]
        image_only = latents.new_zeros(rows, frames)
        pixels: Tensor = self.decoder(latents.flatten(0, 1), image_only, frames)
        return pixels.view(rows, frames, *pixels.shape[1:])


def _split(vae: Any) -> tuple[nn.Module, nn.Module]:
    encoder = VaeHalf(vae.encoder, vae.quant_conv, PosteriorMean())
    return encoder, VaeHalf(_FrameDecoder(vae.decoder))


TEMPORAL_VAE_MODEL = VaeModel(diffusers.AutoencoderKLTemporalDecoder.from_config, _split)
