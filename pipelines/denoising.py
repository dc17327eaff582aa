"""Drives a sampler: each of its requests becomes rows, whose outputs guidance and masks combine."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipelines.calls import Call, Work, finite
from pipelines.catalog.tasks import SkipLayers
from pipelines.families import Inputs
from pipelines.pipeline import Pipeline
from pipelines.sampling.levels import TIMESTEPS
from pipelines.sampling.run import Run, Sampling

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
    slg: SkipLayers | None = None


def guidance_input(guidance: float, width: int | None) -> Tensor:
    """A distilled scale. Latent consistency models take it embedded (Luo et al. 2023)."""
    if width is None:
        return torch.tensor([float(guidance)])
    angles = 1000 * (guidance - 1) * torch.logspace(0, -4, width // 2)
    return torch.cat([angles.sin(), angles.cos()])[None]


def _with_length_of(prompted: Tensor, guided: Tensor) -> Tensor:
    """Patch by patch."""
    wanted, found = (functional.pixel_unshuffle(each, 2) for each in (prompted, guided))
    lengths = wanted.norm(dim=1, keepdim=True)
    return functional.pixel_shuffle(functional.normalize(found, dim=1) * lengths, 2)


def _skipping(slg: SkipLayers | None, run: Run, sigma: float) -> SkipLayers | None:
    step, steps = sum(stop >= sigma * (1 - 1e-9) for stop in run.sigmas[1:]), len(run.sigmas) - 1
    return slg if slg and slg.start * steps < step < slg.end * steps else None


def _predict(
    pipeline: Pipeline, guide: Guide, latent: Tensor, timestep: float, slg: SkipLayers | None
) -> Work[Tensor]:
    if guide.extra_channels is not None:
        latent = torch.cat([latent, guide.extra_channels], dim=1)
    shared = {"latent": latent, "timestep": torch.tensor([timestep])}
    share = max(latent.shape[2] * latent.shape[3] / _CELLS_PER_PASS, 1 / _MOST_ROWS)
    rows: list[dict[str, Any]] = [*guide.rows]
    if slg:
        rows.append(rows[0] | {"skip_layers": slg.layers})
    outputs = yield [Call(pipeline.diffusion, shared | row, share) for row in rows]
    prompted = outputs[0][0]
    guided = outputs[len(guide.rows) - 1][0].lerp(prompted, guide.cfg_scale)
    if pipeline.model.family.keeps_guided_length:
        guided = _with_length_of(prompted, guided)
    return guided + slg.scale * (prompted - outputs[-1][0]) if slg else guided


def _denoised(pipeline: Pipeline, guide: Guide, run: Run, x: Tensor, sigma: float) -> Work[Tensor]:
    prediction, shrink, timestep = pipeline.model.prediction, 1.0, TIMESTEPS * sigma
    if prediction != "flow":
        shrink, timestep = 1 / math.sqrt(1 + sigma**2), run.levels.timestep(sigma)
    slg = _skipping(guide.slg, run, sigma)
    predicted = yield from _predict(pipeline, guide, x * shrink, timestep, slg)
    if prediction == "v":
        denoised = x * shrink**2 - predicted * (sigma * shrink)
    else:
        denoised = x - predicted * sigma
    finite(denoised, pipeline.diffusion)
    if guide.repaint is not None and guide.original is not None:
        return guide.original.lerp(denoised, guide.repaint)
    return denoised


def denoise(pipeline: Pipeline, guide: Guide, sampling: Sampling, run: Run) -> Work[Tensor]:
    request = next(sampling)
    while True:
        denoised = yield from _denoised(pipeline, guide, run, *request)
        try:
            request = sampling.send(denoised)
        except StopIteration as end:
            latent: Tensor = end.value
            return latent
