"""Takes one task from noise to a latent. Images and videos of every family go through here."""

from dataclasses import dataclass

from torch import Tensor

from pipelines.engine.calls import Work
from pipelines.families.base import family_model
from pipelines.generate.conditioning import Conditioning, PromptEncoder
from pipelines.generate.controlnet import prepare_control
from pipelines.generate.denoising import GuidedDenoiser, run_sampler
from pipelines.generate.guidance import guidance_schedule
from pipelines.generate.inpainting import prepare_inpainting
from pipelines.generate.previews import ProgressReporter
from pipelines.generate.vae import Vae
from pipelines.loading.pipeline import Pipeline
from pipelines.media.images import Size
from pipelines.sampling.base import SamplerContext
from pipelines.sampling.noise import noise_source
from pipelines.sampling.noise_schedule import (
    ContinuousNoiseSchedule,
    DiscreteNoiseSchedule,
    FlowNoiseSchedule,
    NoiseSchedule,
)
from pipelines.sampling.samplers import SAMPLER_FUNCTIONS
from pipelines.sampling.schedules import schedule
from pipelines.sampling.step_cache import StepCache
from pipelines.specs.family import BetaSchedule, EdmSchedule
from pipelines.tasks import ImageTask


@dataclass(frozen=True)
class SamplingPass:
    """One run of the sampler. The hires fix is a second one."""

    size: Size
    steps: int  # of the whole schedule
    last_steps: int | None = None  # img2img runs only so many, at the schedule's end
    start: Tensor | None = None  # the latent that img2img adds noise to
    original: Tensor | None = None  # the latent to keep outside a mask, if it is known already


class TaskSampler:
    """Runs a task's sampling passes.

    Making one loads the files that the task names, so a wrong one fails before any device works.
    Do it on a host thread.
    """

    def __init__(
        self, pipeline: Pipeline, task: ImageTask, vae: Vae, progress: ProgressReporter
    ) -> None:
        self._pipeline = pipeline
        self._task = task
        self._vae = vae
        self._progress = progress
        self._family = pipeline.model.family
        self._prompt_encoder = PromptEncoder(pipeline, task)
        self._controlnets = [pipeline.aux_models.controlnets.get(c.file) for c in task.controls]
        self._conditioning: Conditioning | None = None

    def sample(self, sampling_pass: SamplingPass) -> Work[Tensor]:
        """Run one pass, and return its final latent."""
        task = self._task
        noise_schedule = self._noise_schedule(sampling_pass.size)
        sigmas = schedule(
            task.scheduler,
            sampling_pass.steps,
            noise_schedule,
            ays=self._family.ays,
            last=sampling_pass.last_steps,
        )
        denoiser = yield from self._denoiser(sampling_pass, noise_schedule, sigmas)

        shape = self._family.latent_format.shape(*sampling_pass.size, task.frames)
        noise = noise_source(task.rng, task.seed, shape)
        if sampling_pass.start is None:
            x = noise() * noise_schedule.initial_noise_scale(sigmas[0])
        else:
            x = noise() * sigmas[0] + sampling_pass.start * noise_schedule.signal(sigmas[0])

        context = SamplerContext(sigmas, noise, task.eta or 0.0, noise_schedule)
        sampling = SAMPLER_FUNCTIONS[task.sampler](x, context)
        step_cache = StepCache(context) if task.preset == "fast" else None
        return (
            yield from run_sampler(
                sampling, context.num_steps, denoiser, self._progress, step_cache
            )
        )

    def _noise_schedule(self, size: Size) -> NoiseSchedule:
        noise = self._family.noise
        if isinstance(noise, BetaSchedule):
            return DiscreteNoiseSchedule(noise, self._pipeline.model.zero_snr)
        if isinstance(noise, EdmSchedule):
            return ContinuousNoiseSchedule(noise.sigma_min, noise.sigma_max, noise.sigma_data)
        if self._task.flow_shift is not None:
            return FlowNoiseSchedule(self._task.flow_shift)
        width, height = size
        patches = width * height // self._family.size_multiple**2
        return FlowNoiseSchedule(noise.shift_at(patches), noise.last_sigma)

    def _encode_task(self) -> Work[Conditioning]:
        """Encode the prompts, and the images if the family's denoiser takes any."""
        conditioning = yield from self._prompt_encoder.encode()
        image_inputs = family_model(self._family).image_inputs
        if image_inputs is None:
            return conditioning
        inputs = yield from image_inputs(
            self._pipeline.model, self._task, self._vae.encode_unscaled
        )
        return conditioning.with_inputs(*inputs)

    def _denoiser(
        self, sampling_pass: SamplingPass, noise_schedule: NoiseSchedule, sigmas: list[float]
    ) -> Work[GuidedDenoiser]:
        task = self._task
        model = self._pipeline.model
        size = sampling_pass.size
        encode = self._vae.encode
        if self._conditioning is None:
            self._conditioning = yield from self._encode_task()
        size_inputs = family_model(self._family).size_inputs
        conditioning = self._conditioning.with_inputs(
            positive=size_inputs(*size, False), negative=size_inputs(*size, True)
        )
        inpainting = yield from prepare_inpainting(
            model, task, size, encode, sampling_pass.original
        )
        controls = []
        for network, control in zip(self._controlnets, task.controls, strict=True):
            controls.append((yield from prepare_control(network, control, size, encode)))
        return GuidedDenoiser(
            model=model,
            noise_schedule=noise_schedule,
            guidance=guidance_schedule(self._pipeline, task, conditioning, sigmas),
            controls=controls,
            inpainting=inpainting,
        )
