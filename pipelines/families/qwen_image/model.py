"""Qwen-Image: a transformer that reads the last states of Qwen2.5-VL's language model."""

from typing import Any

from torch import Tensor

from pipelines.families.base import FamilyModel
from pipelines.models.causal_vae import still_image_vae
from pipelines.models.denoisers import Denoiser
from pipelines.models.patches import Fp32TimeEmbedding, from_patches, to_patches


class QwenImage(Denoiser):
    """Double-stream blocks on 2x2 patches."""

    LIBRARY_CLASS = "QwenImageTransformer2DModel"

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        network.time_text_embed = Fp32TimeEmbedding(network.time_text_embed)

    def forward(
        self, latent: Tensor, timestep: Tensor, context: Tensor, context_mask: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        self.network.time_text_embed.values = (timestep / 1000,)
        grids = [[(1, latent.shape[2] // 2, latent.shape[3] // 2)]] * len(latent)
        output = self.network(to_patches(latent), context, context_mask, timestep / 1000, grids)
        return (from_patches(output.sample, latent),)


MODEL = FamilyModel(denoiser=QwenImage, vae=still_image_vae("AutoencoderKLQwenImage"))
