"""txt2img and img2img, with masks and the hires fix."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pipelines.engine.calls import Work
from pipelines.families.base import family_model
from pipelines.generate import tiling
from pipelines.generate.conditioning import Conditioning, PromptEncoder
from pipelines.generate.controlnet import prepare
from pipelines.generate.denoising import Guidance, denoised, run_sampler
from pipelines.generate.previews import ProgressCallback, ProgressReporter, decoded, projected
from pipelines.generate.upscale import select_upscaler, upscale_image
from pipelines.loading.pipeline import Pipeline
from pipelines.media.images import Size, resized, to_image, to_tensor
from pipelines.sampling.base import SamplerContext
from pipelines.sampling.noise import noise_source
from pipelines.sampling.noise_schedule import (
    DiscreteNoiseSchedule,
    FlowNoiseSchedule,
    NoiseSchedule,
)
from pipelines.sampling.samplers import IMPLEMENTATIONS
from pipelines.sampling.schedules import schedule
from pipelines.sampling.step_cache import StepCache
from pipelines.specs.family import FlowSchedule
from pipelines.tasks import LATENT_UPSCALERS, Hires, ImageTask

CELL = 8  # pixels per latent cell
ENCODING = tiling.Tiling(CELL, 1, tile=64, overlap=16)
_DECODING = tiling.Tiling(1, CELL, tile=64, overlap=16)


@dataclass(frozen=True)
class _Pass:
    size: Size
    steps: int  # of the whole schedule,
    last: int  # of which this many run


def native_size(size: Size, limit: int | None, multiple: int = CELL) -> Size:
    """The size to draw at: the same shape, with no side above the limit."""
    shrink = min(1, limit / max(size)) if limit else 1
    width, height = (max(1, round(side * shrink / multiple)) * multiple for side in size)
    return width, height


class _ImageGenerator:
    def __init__(
        self, pipeline: Pipeline, task: ImageTask, report: ProgressCallback | None
    ) -> None:
        self.pipeline, self.task, self.model = pipeline, task, pipeline.model
        self.family, self.code = self.model.family, family_model(self.model.family.name)
        self.source = None if task.image is None else Image.fromarray(task.image)
        self.mask = None if task.mask is None else Image.fromarray(task.mask)
        # Named files load here, on a host thread, so a wrong one fails before any device works.
        aux_models, self.reader = pipeline.aux_models, PromptEncoder(pipeline, task)
        self.controls = [(aux_models.controlnets.get(each.file), each) for each in task.controls]
        self.decoder = task.decoder and aux_models.decoders.get(task.decoder)
        glimpse = partial(projected, pipeline.vae_encode, self.encode)
        if task.previewer:
            glimpse = partial(decoded, aux_models.decoders.get(task.previewer))
        self.watcher = ProgressReporter(report, glimpse, task.previews)
        hires = task.hires
        self.enlarger = (
            select_upscaler(pipeline, hires.upscaler, hires.upscaler_file) if hires else None
        )
        self.conditions = Conditioning([], ())

    def paint(self) -> Work[Image.Image]:
        task, limit = self.task, self.pipeline.max_native_size
        size = native_size((task.width, task.height), limit, self.family.size_multiple)
        start = original = None
        last, flows = task.steps, isinstance(self.family.noise, FlowSchedule)
        if self.source is not None and task.strength is not None:
            original = yield from self.encode_source(self.source, size)
            start = self.cleared(original)
            # A flow's first step leaves nothing of the picture, so there the count is not raised.
            wanted = task.strength * task.steps
            last = min(max(1, math.ceil(wanted - 1e-9)) if flows else int(wanted) + 1, task.steps)
        self.watcher.later = task.hires.steps if task.hires else 0
        self.conditions = yield from self.reader.read()
        latent = yield from self.sample(_Pass(size, task.steps, last), start, original)
        if hires := task.hires:
            self.watcher.earlier, self.watcher.later = last, 0
            size = native_size(task.final_size, limit, self.family.size_multiple)
            start = yield from self.enlarge_latent(latent, size, hires)
            steps = int(hires.steps / min(hires.strength, 0.999))
            if flows:
                steps = math.ceil(hires.steps / hires.strength - 1e-9)
            latent = yield from self.sample(_Pass(size, steps, hires.steps), start)
        picture = yield from self.decode(latent)
        if picture.size != task.final_size:
            picture = yield from upscale_image(self.pipeline.upscaler, picture, task.final_size)
        if self.source is not None and self.mask is not None:
            return Image.composite(picture, self.source, self.mask)
        return picture

    def encode(self, pixels: Tensor) -> Work[Tensor]:
        stage, tiled = self.pipeline.vae_encode, self.task.vae_tiling
        latent = yield from tiling.apply(stage, pixels * 2 - 1, ENCODING, tiled=tiled)
        return (latent - self.family.latent_shift) * self.family.latent_scale

    def encode_source(self, source: Image.Image, size: Size) -> Work[Tensor]:
        if self.task.latent_source is None:
            return (yield from self.encode(to_tensor(resized(source, size))))
        source = Image.fromarray(self.task.latent_source)
        own = native_size(source.size, self.pipeline.max_native_size)
        latent = yield from self.encode(to_tensor(resized(source, own)))
        return functional.interpolate(latent, (size[1] // CELL, size[0] // CELL), mode="bilinear")

    def cleared(self, latent: Tensor) -> Tensor:
        task = self.task
        if self.mask is None or task.masked_start == "image":
            return latent
        inside = (
            functional.adaptive_avg_pool2d(to_tensor(self.mask), (latent.shape[2], latent.shape[3]))
            >= 0.5
        )
        noise = noise_source(task.rng, task.seed, latent.shape)()
        return torch.where(inside, noise * (task.masked_start == "noise"), latent)

    def decode(self, latent: Tensor) -> Work[Image.Image]:
        stage, tiled = self.decoder or self.pipeline.vae_decode, self.task.vae_tiling
        if not self.decoder:
            latent = latent / self.family.latent_scale + self.family.latent_shift
        pixels = yield from tiling.apply(stage, latent, _DECODING, tiled=tiled)
        yield []
        return to_image(pixels / 2 + 0.5)

    def enlarge_latent(self, latent: Tensor, size: Size, hires: Hires) -> Work[Tensor]:
        if mode := LATENT_UPSCALERS.get(hires.upscaler):
            return functional.interpolate(latent, (size[1] // CELL, size[0] // CELL), mode=mode)
        picture = yield from upscale_image(self.enlarger, (yield from self.decode(latent)), size)
        return (yield from self.encode(to_tensor(picture)))

    def guide(self, size: Size, original: Tensor | None) -> Work[Guidance]:
        rows = [
            row | self.code.size_inputs(*size, i == 1) for i, row in enumerate(self.conditions.rows)
        ]
        if self.mask is None and not self.model.inpaints:
            return Guidance(rows, self.task.cfg_scale)
        pixels, wanted = torch.zeros(1, 3, size[1], size[0]), torch.ones(1, 1, size[1], size[0])
        if self.source is not None and self.mask is not None:
            pixels = to_tensor(resized(self.source, size))
            # The maximum keeps a stroke thinner than a cell; any grey is drawn, then blended in.
            wanted = functional.adaptive_max_pool2d(to_tensor(self.mask), size[::-1])
        if self.model.inpaints:
            hole = (wanted >= 0.5).float()
            visible = yield from self.encode(pixels.lerp(torch.tensor(0.5), hole))
            channels = torch.cat([functional.max_pool2d(hole, CELL), visible], dim=1)
            return Guidance(rows, self.task.cfg_scale, extra_channels=channels)
        if original is None:
            original = yield from self.encode(pixels)
        repaint = (functional.max_pool2d(wanted, CELL) > 0.05).float()
        return Guidance(rows, self.task.cfg_scale, repaint=repaint, original=original)

    def sample(
        self, plan: _Pass, start: Tensor | None, original: Tensor | None = None
    ) -> Work[Tensor]:
        task, width, height = self.task, plan.size[0] // CELL, plan.size[1] // CELL
        noise_schedule = self.noise_schedule(patches=width * height // 4)
        sigmas = schedule(task.scheduler, plan.steps, noise_schedule, self.family.ays, plan.last)
        guide = yield from self.steer((yield from self.guide(plan.size, original)), plan.size)
        noise = noise_source(task.rng, task.seed, (1, self.family.latent_channels, height, width))
        x = noise() * sigmas[0] + (0 if start is None else start * noise_schedule.signal(sigmas[0]))
        run = SamplerContext(sigmas, noise, task.eta or 0.0, noise_schedule)
        sampling, denoiser = (
            IMPLEMENTATIONS[task.sampler](x, run),
            partial(denoised, self.pipeline, guide, run),
        )
        forecast = StepCache(run) if task.preset == "fast" else None
        return (yield from run_sampler(sampling, run, denoiser, self.watcher, forecast))

    def steer(self, guide: Guidance, size: Size) -> Work[Guidance]:
        task, personal, steerings = self.task, self.conditions.personal, []
        for network, control in self.controls:
            steerings.append((yield from prepare(network, control, size, self.encode)))
        later = (task.identity.start, personal) if task.identity and personal else None
        patches = self.conditions.patches
        return replace(guide, slg=task.slg, patches=patches, steerings=steerings, later=later)

    def noise_schedule(self, patches: int) -> NoiseSchedule:
        noise = self.family.noise
        if not isinstance(noise, FlowSchedule):
            return DiscreteNoiseSchedule(noise, self.model.zero_snr)
        if self.task.flow_shift is not None:
            return FlowNoiseSchedule(self.task.flow_shift)
        return FlowNoiseSchedule(noise.shift_at(patches), noise.last_sigma)


def generate_image(
    pipeline: Pipeline, task: ImageTask, report: ProgressCallback | None = None
) -> Work[Image.Image]:
    return (yield from _ImageGenerator(pipeline, task, report).paint())
