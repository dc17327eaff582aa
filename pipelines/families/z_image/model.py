"""Z-Image: a transformer that reads the states of Qwen3's second-to-last layer."""

import torch
from torch import Tensor

from pipelines.families.base import FamilyModel
from pipelines.models.denoisers import Denoiser


class ZImage(Denoiser):
    """Single-stream blocks. Its time runs from noise to image, so its velocity is reversed."""

    LIBRARY_CLASS = "ZImageTransformer2DModel"
    STACKS = ("layers",)
    UNBATCHED = ("cap_embedder",)

    def forward(
        self, latent: Tensor, timestep: Tensor, context: Tensor, context_mask: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        texts = list(context)
        if context_mask is not None:
            texts = [text[real] for text, real in zip(texts, context_mask.bool(), strict=True)]
        outputs = self.network(list(latent.unsqueeze(2)), 1 - timestep / 1000, texts).sample
        return (-torch.stack(outputs).squeeze(2),)


MODEL = FamilyModel(denoiser=ZImage)
