"""PixArt: a transformer with cross-attention to T5's states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipelines.engine.calls import Work
from pipelines.families.base import FamilyModel, Inputs, Prompt
from pipelines.models.denoisers import Denoiser
from pipelines.text.encoder import TextEncoder


class PixArt(Denoiser):
    """It predicts the noise and its variance, of which only the noise is used."""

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
        return (output.sample[:, : latent.shape[1]],)


def encode_prompt(encoders: Sequence[TextEncoder], prompt: Prompt) -> Work[Inputs]:
    """Return T5's states for the prompt in lower case, as its training captions were."""
    lowered = "BREAK".join(piece.lower() for piece in prompt.text.split("BREAK"))
    encoded = yield from encoders[0].encode(lowered)
    return {"context": encoded.states}


def size_inputs(width: int, height: int, negative: bool) -> Inputs:
    """Return the size and the aspect ratio. Only PixArt-alpha at 1024 pixels reads them."""
    return {"sizes": torch.tensor([[height, width, height / width]])}


MODEL = FamilyModel(denoiser=PixArt, encode_prompt=encode_prompt, size_inputs=size_inputs)
