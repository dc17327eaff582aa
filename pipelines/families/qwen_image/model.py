"""Qwen-Image: the last states of Qwen2.5-VL's language model."""

from typing import Any

from torch import Tensor

from pipelines.families.plain import condition, size_inputs
from pipelines.models.denoisers import Denoiser
from pipelines.models.patches import ExactTime, from_patches, to_patches

__all__ = ["DENOISER", "condition", "size_inputs"]


class QwenImage(Denoiser):
    LIBRARY_CLASS = "QwenImageTransformer2DModel"

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        network.time_text_embed = ExactTime(network.time_text_embed)

    def forward(
        self, latent: Tensor, timestep: Tensor, context: Tensor, context_mask: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        self.network.time_text_embed.values = (timestep / 1000,)
        grids = [[(1, latent.shape[2] // 2, latent.shape[3] // 2)]] * len(latent)
        output = self.network(to_patches(latent), context, context_mask, timestep / 1000, grids)
        return (from_patches(output.sample, latent),)


DENOISER = QwenImage
