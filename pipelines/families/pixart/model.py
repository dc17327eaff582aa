"""PixArt: T5's states for the prompt in lower case, as its captions were."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipelines.engine.calls import Work
from pipelines.families.base import Inputs
from pipelines.models.denoisers import Denoiser
from pipelines.text.encoder import TextEncoder


class PixArt(Denoiser):
    LIBRARY_CLASS = "PixArtTransformer2DModel"

    def forward(
        self,
        latent: Tensor,
        timestep: Tensor,
        context: Tensor,
        sizes: Tensor,
        context_mask: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        shape = {"resolution": sizes[:, :2], "aspect_ratio": sizes[:, 2:]}
        output = self.network(latent, context, timestep, shape, encoder_attention_mask=context_mask)
        return (output.sample[:, : latent.shape[1]],)  # the rest is a variance


DENOISER = PixArt


def condition(
    encoders: Sequence[TextEncoder], prompt: str, clip_skip: int, negative: bool
) -> Work[Inputs]:
    lowered = "BREAK".join(piece.lower() for piece in prompt.split("BREAK"))
    return {"context": (yield from encoders[0].encode(lowered)).states}


def size_inputs(width: int, height: int, negative: bool) -> Inputs:
    """Only PixArt-alpha at 1024 pixels reads them."""
    return {"sizes": torch.tensor([[height, width, height / width]])}
