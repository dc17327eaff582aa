"""SDXL: a UNet that reads its encoders' states side by side, a pooled vector, and the size."""

from collections.abc import Sequence

import torch

from pipelines.engine.calls import Work
from pipelines.families.base import FamilyModel, Inputs, Prompt
from pipelines.models.controlnets import UNetControlNet
from pipelines.models.denoisers import UNet
from pipelines.text.encoder import TextEncoder


def encode_prompt(encoders: Sequence[TextEncoder], prompt: Prompt) -> Work[Inputs]:
    """Return every encoder's states, and the last one's pooled vector."""
    encoded = []
    for encoder in encoders:
        encoded.append((yield from encoder.encode(prompt.text, prompt.clip_skip)))
    pooled = encoded[-1].pooled
    assert pooled is not None
    inputs = {"context": torch.cat([each.states for each in encoded], dim=2), "pooled": pooled}
    if prompt.is_negative and not prompt.text:  # it was trained with zeros for "no prompt"
        return {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
    return inputs


def size_inputs(width: int, height: int, negative: bool) -> Inputs:
    """Return the original size, the crop's corner and the target size."""
    return {"sizes": torch.tensor([[height, width, 0, 0, height, width]], dtype=torch.float32)}


MODEL = FamilyModel(
    denoiser=UNet, controlnet=UNetControlNet, encode_prompt=encode_prompt, size_inputs=size_inputs
)
