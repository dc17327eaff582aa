"""The denoising loop: answers each of a sampler's evaluations with one guided prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pipelines.engine.calls import ForwardCall, Work, require_finite
from pipelines.generate.controlnet import ControlInput, controlnet_residuals
from pipelines.generate.guidance import Guidance, weighted_sum
from pipelines.generate.inpainting import Inpainting
from pipelines.generate.previews import ProgressReporter
from pipelines.sampling.base import Evaluation, Sampling
from pipelines.sampling.noise_schedule import NoiseSchedule
from pipelines.sampling.step_cache import StepCache
from pipelines.specs.latent_format import LatentFormat
from pipelines.specs.model import ModelSpec

# Batching gains little on large images, so a batch is capped at sixteen rows of 512x512.
PIXELS_PER_BATCH = 16 * 512 * 512
_MAX_ROWS = 64


def row_cost(latent: Tensor, latent_format: LatentFormat) -> float:
    """Return the fraction of a full batch that one row takes, counting all of its frames."""
    cells = latent.numel() // latent_format.channels
    return max(cells * latent_format.spatial_factor**2 / PIXELS_PER_BATCH, 1 / _MAX_ROWS)


def _with_norm_of(reference: Tensor, guided: Tensor, patch_size: int) -> Tensor:
    """Rescale each patch of the guided prediction to the length that it has in the reference."""
    lengths = functional.pixel_unshuffle(reference, patch_size).norm(dim=1, keepdim=True)
    directions = functional.normalize(functional.pixel_unshuffle(guided, patch_size), dim=1)
    return functional.pixel_shuffle(directions * lengths, patch_size)


@dataclass(frozen=True, kw_only=True)
class GuidedDenoiser:
    """A model as samplers see it: from a noisy latent and its sigma to a denoised estimate."""

    model: ModelSpec
    noise_schedule: NoiseSchedule
    guidance: Sequence[Guidance]  # for each step
    controls: Sequence[ControlInput] = ()
    inpainting: Inpainting

    def __call__(self, evaluation: Evaluation) -> Work[Tensor]:
        """Return the denoised estimate."""
        x, sigma, step, _ = evaluation
        input_scale = self.noise_schedule.input_scale(sigma)
        timestep = self.noise_schedule.model_timestep(sigma)
        prediction = yield from self._predict(x * input_scale, timestep, step)
        signal = self.noise_schedule.sigma_data * input_scale
        if self.model.prediction == "v":
            denoised = x * signal**2 - prediction * (sigma * signal)
        elif self.model.prediction == "edm":  # Karras et al. 2022, table 1
            denoised = x * signal**2 + prediction * (sigma * signal)
        else:
            denoised = x - prediction * sigma
        require_finite(denoised, self.guidance[step].denoiser)
        return self.inpainting.keep_unmasked(denoised)

    def _predict(self, latent: Tensor, timestep: float, step: int) -> Work[Tensor]:
        """Run the step's rows, and return the weighted sum of the network's predictions."""
        guidance = self.guidance[step]
        family = self.model.family
        cost = row_cost(latent, family.latent_format)
        shared = {"latent": latent, "timestep": torch.tensor([timestep])}
        rows = [shared | row.inputs for row in guidance.rows]

        active = [each for each in self.controls if each.is_active(step, len(self.guidance))]
        residuals = yield from controlnet_residuals(rows, active, self.model, cost)
        # ControlNets take the plain latent, even where the denoiser takes more channels.
        full_latent = {"latent": self.inpainting.with_extra_channels(latent)}
        outputs = yield [
            ForwardCall(guidance.denoiser, row | full_latent | more, cost, guidance.patches)
            for row, more in zip(rows, residuals, strict=True)
        ]

        predictions = [output[0] for output in outputs]
        guided = weighted_sum(guidance.rows, predictions)
        if family.keeps_guided_length:
            return _with_norm_of(predictions[0], guided, family.latent_format.patch_size)
        return guided


def run_sampler(
    sampling: Sampling,
    steps: int,
    denoiser: Callable[[Evaluation], Work[Tensor]],
    progress: ProgressReporter,
    step_cache: StepCache | None = None,
) -> Work[Tensor]:
    """Run a sampler to its end, and return the final latent."""
    evaluation = next(sampling)
    while True:
        denoised = step_cache.extrapolate(evaluation.sigma) if step_cache else None
        if denoised is None:
            denoised = yield from denoiser(evaluation)
            if step_cache:
                step_cache.record(evaluation.sigma, denoised)
        yield from progress.on_step(evaluation.step + 1, steps, denoised)
        try:
            evaluation = sampling.send(denoised)
        except StopIteration as end:
            latent: Tensor = end.value
            return latent
