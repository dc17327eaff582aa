"""img2vid, with Stable Video Diffusion (Blattmann et al. 2023)."""

import math

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from devices.errors import OutOfMemoryError
from pipelines.engine.calls import ForwardCall, Stage, Work, require_finite
from pipelines.generate import tiling
from pipelines.generate.denoising import CELLS_PER_PASS, run_sampler
from pipelines.generate.image import CELL, ENCODING
from pipelines.generate.previews import ProgressReporter
from pipelines.loading.pipeline import Pipeline
from pipelines.media.images import to_image, to_tensor
from pipelines.models.vision import normalize_pixels
from pipelines.sampling.base import SamplerContext
from pipelines.sampling.noise import noise_source
from pipelines.sampling.noise_schedule import ContinuousNoiseSchedule
from pipelines.sampling.samplers import IMPLEMENTATIONS
from pipelines.sampling.schedules import schedule
from pipelines.tasks import VideoTask

_LEVELS = ContinuousNoiseSchedule(0.002, 700.0)


def _for_clip(pixels: Tensor, side: int) -> Tensor:
    """As in training: a Gaussian blur against aliasing, then a bicubic squeeze into a square."""
    for _ in range(2):  # along the rows, then turned
        sigma = max((pixels.shape[3] / side - 1) / 2, 0.001)
        reach = int(max(4 * sigma, 3)) // 2
        taps = (-(torch.arange(-reach, reach + 1.0) ** 2) / (2 * sigma**2)).softmax(0)
        padded = functional.pad(pixels, (reach, reach, 0, 0), mode="reflect")
        pixels = (padded.unfold(3, len(taps), 1) @ taps).transpose(2, 3)
    square = functional.interpolate(pixels, (side, side), mode="bicubic", align_corners=True)
    return normalize_pixels(square)


def _decode(stage: Stage, latents: Tensor, chunk: int) -> Work[list[Image.Image]]:
    """Frames that are decoded together flicker less. Whenever memory runs out, take fewer."""
    frames: list[Image.Image] = []
    while len(frames) < latents.shape[1]:
        try:
            [(pixels,)] = yield [ForwardCall(stage, {"tile": latents[:, len(frames) :][:, :chunk]})]
        except OutOfMemoryError:
            if chunk == 1:
                raise
            chunk //= 2
            continue
        yield []
        frames += [to_image(frame[None] / 2 + 0.5) for frame in require_finite(pixels, stage)[0]]
    return frames


def generate_video(
    pipeline: Pipeline, task: VideoTask, watcher: ProgressReporter
) -> Work[list[Image.Image]]:
    model, eye = pipeline.model, pipeline.text_encoders[0].stage
    pixels = to_tensor(Image.fromarray(task.image))
    side = model.text_encoders[0].config["image_size"]
    [(seen,)] = yield [ForwardCall(eye, {"pixels": _for_clip(pixels, side)})]
    yield []
    shape = 1, task.frames, 4, task.height // CELL, task.width // CELL
    noise = noise_source(task.rng, task.seed, shape)
    # It has a seed of its own, so that the frames' noise does not depend on how much is asked for.
    grain = noise_source(task.rng, task.seed + 1, tuple(pixels.shape))() * task.augmentation
    still = yield from tiling.apply(
        pipeline.vae_encode, 2 * pixels - 1 + grain, ENCODING, tiled=False
    )
    sizes = torch.tensor([[task.fps - 1, task.motion, task.augmentation]])  # it counts from zero
    shown = [(still[:, None].expand(shape), require_finite(seen, eye)[:, None])]
    if (task.min_cfg_scale, task.cfg_scale) != (1, 1):
        shown.append((torch.zeros(shape), torch.zeros_like(shown[0][1])))
    scales = torch.linspace(task.min_cfg_scale, task.cfg_scale, task.frames).view(1, -1, 1, 1, 1)
    batch_cost = task.frames * shape[3] * shape[4] / CELLS_PER_PASS

    def denoised(x: Tensor, sigma: float, step: int) -> Work[Tensor]:
        shrink, time = 1 / math.hypot(1, sigma), torch.tensor([math.log(sigma) / 4])
        common = {"timestep": time, "sizes": sizes}
        rows = [{"latent": torch.cat([x * shrink, a], dim=2), "context": b} for a, b in shown]
        outputs = yield [ForwardCall(pipeline.diffusion, common | row, batch_cost) for row in rows]
        velocity = outputs[-1][0].lerp(outputs[0][0], scales)
        return require_finite(x * shrink**2 - velocity * (sigma * shrink), pipeline.diffusion)

    run = SamplerContext(
        schedule("karras", task.steps, _LEVELS, ()), noise, task.eta or 0.0, _LEVELS
    )
    sampling = IMPLEMENTATIONS[task.sampler](noise() * math.hypot(1, run.sigmas[0]), run)
    latents = (yield from run_sampler(sampling, run, denoised, watcher)) / model.family.latent_scale
    return (yield from _decode(pipeline.vae_decode, latents, task.decode_frames))
