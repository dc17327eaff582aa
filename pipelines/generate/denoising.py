"""Drives a sampler: each of its requests becomes rows, whose outputs guidance and masks combine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from devices.layers.lora import LoraPatches
from pipelines.engine.calls import ForwardCall, Work, require_finite
from pipelines.families.base import Inputs
from pipelines.generate.controlnet import ControlInput, controlnet_residuals
from pipelines.generate.previews import ProgressReporter
from pipelines.loading.pipeline import Pipeline
from pipelines.sampling.base import SamplerContext, Sampling
from pipelines.sampling.noise_schedule import TIMESTEPS
from pipelines.sampling.step_cache import StepCache
from pipelines.tasks import SkipLayers

# Batching gains little on large pictures, so a pass is capped at sixteen rows of 512x512.
CELLS_PER_PASS = 16 * 64 * 64
_MOST_ROWS = 64


@dataclass(frozen=True)
class Guidance:
    rows: list[Inputs]  # the prompt's inputs, then the negative prompt's if guidance is on
    cfg_scale: float
    extra_channels: Tensor | None = None  # an inpainting model's mask and masked picture
    repaint: Tensor | None = None  # for other models: where to draw,
    original: Tensor | None = None  # and the latent to keep elsewhere
    slg: SkipLayers | None = None
    patches: LoraPatches = ()
    steerings: Sequence[ControlInput] = ()
    later: tuple[float, Inputs] | None = None  # past this fraction, these replace the prompt's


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


def _predict(
    pipeline: Pipeline, guide: Guidance, latent: Tensor, timestep: float, step: int, steps: int
) -> Work[Tensor]:
    model, prompts = pipeline.model, list(guide.rows)
    if guide.later and (not guide.later[0] or step > int(guide.later[0] * steps)):
        prompts[0] = prompts[0] | guide.later[1]
    shared = {"latent": latent, "timestep": torch.tensor([timestep])}
    batch_cost = max(latent.shape[2] * latent.shape[3] / CELLS_PER_PASS, 1 / _MOST_ROWS)
    rows: list[dict[str, Any]] = [shared | prompt for prompt in prompts]
    acting = [each for each in guide.steerings if each.acts(step, steps)]
    for row, more in zip(
        rows, (yield from controlnet_residuals(rows, acting, model, batch_cost)), strict=True
    ):
        row |= more
        if guide.extra_channels is not None:
            row["latent"] = torch.cat([latent, guide.extra_channels], dim=1)
    slg = (
        guide.slg if guide.slg and guide.slg.start * steps < step < guide.slg.end * steps else None
    )
    if slg:
        rows.append(rows[0] | {"skip_layers": slg.layers})
    outputs = yield [
        ForwardCall(pipeline.diffusion, row, batch_cost, guide.patches) for row in rows
    ]
    prompted = outputs[0][0]
    guided = outputs[len(prompts) - 1][0].lerp(prompted, guide.cfg_scale)
    if model.family.keeps_guided_length:
        guided = _with_length_of(prompted, guided)
    return guided + slg.scale * (prompted - outputs[-1][0]) if slg else guided


def denoised(
    pipeline: Pipeline, guide: Guidance, run: SamplerContext, x: Tensor, sigma: float, step: int
) -> Work[Tensor]:
    prediction, shrink, timestep = pipeline.model.prediction, 1.0, TIMESTEPS * sigma
    if prediction != "flow":
        shrink, timestep = 1 / math.sqrt(1 + sigma**2), run.noise_schedule.timestep(sigma)
    steps = len(run.sigmas) - 1
    predicted = yield from _predict(pipeline, guide, x * shrink, timestep, step, steps)
    if prediction == "v":
        estimate = x * shrink**2 - predicted * (sigma * shrink)
    else:
        estimate = x - predicted * sigma
    require_finite(estimate, pipeline.diffusion)
    if guide.repaint is not None and guide.original is not None:
        return guide.original.lerp(estimate, guide.repaint)
    return estimate


def run_sampler(
    sampling: Sampling,
    run: SamplerContext,
    denoiser: Callable[[Tensor, float, int], Work[Tensor]],
    watcher: ProgressReporter,
    forecast: StepCache | None = None,
) -> Work[Tensor]:
    x, sigma = next(sampling)
    while True:
        step = sum(stop >= sigma * (1 - 1e-9) for stop in run.sigmas[1:])
        if (estimate := forecast.at(step, sigma) if forecast else None) is None:
            estimate = yield from denoiser(x, sigma, step)
            if forecast:
                forecast.note(step, sigma, estimate)
        yield from watcher.stepped(step + 1, len(run.sigmas) - 1, estimate)
        try:
            x, sigma = sampling.send(estimate)
        except StopIteration as end:
            latent: Tensor = end.value
            return latent
