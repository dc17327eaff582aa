"""Drives a sampler: each of its requests becomes rows, whose outputs guidance and masks combine."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pipelines.calls import Call, Work, finite
from pipelines.families import Inputs
from pipelines.pipeline import Pipeline
from pipelines.sampling.run import Sampling

# Batching gains little on large pictures, so a pass is capped at sixteen rows of 512x512.
_CELLS_PER_PASS = 16 * 64 * 64
_MOST_ROWS = 64


@dataclass(frozen=True)
class Guide:
    rows: list[Inputs]  # the prompt's inputs, then the negative prompt's if guidance is on
    cfg_scale: float
    extra_channels: Tensor | None = None  # an inpainting model's mask and masked picture
    repaint: Tensor | None = None  # for other models: where to draw,
    original: Tensor | None = None  # and the latent to keep elsewhere


def guidance_embedding(guidance: float, width: int) -> Tensor:
    """How latent consistency models are told their guidance scale (Luo et al. 2023)."""
    frequencies = torch.logspace(0, -4, width // 2)
    angles = 1000 * (guidance - 1) * frequencies
    return torch.cat([angles.sin(), angles.cos()])[None]


def _denoised(pipeline: Pipeline, guide: Guide, x: Tensor, sigma: float) -> Work[Tensor]:
    shrink = 1 / math.sqrt(1 + sigma**2)
    latent = x * shrink
    if guide.extra_channels is not None:
        latent = torch.cat([latent, guide.extra_channels], dim=1)
    shared = {"latent": latent, "timestep": torch.tensor([pipeline.levels.timestep(sigma)])}
    share = max(x.shape[2] * x.shape[3] / _CELLS_PER_PASS, 1 / _MOST_ROWS)
    outputs = yield [Call(pipeline.diffusion, shared | row, share) for row in guide.rows]
    predicted = outputs[-1][0].lerp(outputs[0][0], guide.cfg_scale)
    if pipeline.model.prediction == "v":
        denoised = x * shrink**2 - predicted * (sigma * shrink)
    else:
        denoised = x - predicted * sigma
    finite(denoised, pipeline.diffusion)
    if guide.repaint is not None and guide.original is not None:
        return guide.original.lerp(denoised, guide.repaint)
    return denoised


def denoise(pipeline: Pipeline, guide: Guide, sampling: Sampling) -> Work[Tensor]:
    request = next(sampling)
    while True:
        denoised = yield from _denoised(pipeline, guide, *request)
        try:
            request = sampling.send(denoised)
        except StopIteration as end:
            latent: Tensor = end.value
            return latent
