"""SDXL: its encoders' states side by side, a pooled vector, and the picture's size."""

from collections.abc import Sequence

import torch

from pipelines.engine.calls import Work
from pipelines.families.base import Inputs
from pipelines.models.denoisers import UNet
from pipelines.text.encoder import TextEncoder

DENOISER = UNet


def condition(
    encoders: Sequence[TextEncoder], prompt: str, clip_skip: int, negative: bool
) -> Work[Inputs]:
    encoded = []
    for encoder in encoders:
        encoded.append((yield from encoder.encode(prompt, clip_skip)))
    pooled = encoded[-1].pooled
    assert pooled is not None
    inputs = {"context": torch.cat([each.states for each in encoded], dim=2), "pooled": pooled}
    if negative and not prompt:  # it was trained with zeros for "no prompt"
        return {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
    return inputs


def size_inputs(width: int, height: int, negative: bool) -> Inputs:
    """Original size, crop corner, target size."""
    return {"sizes": torch.tensor([[height, width, 0, 0, height, width]], dtype=torch.float32)}
