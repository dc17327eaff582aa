import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.reference import psnr
from pipelines.checkpoints import demo
from pipelines.sampling.base import SamplerContext
from pipelines.sampling.names import SAMPLERS
from pipelines.sampling.noise_schedule import DiscreteNoiseSchedule, FlowNoiseSchedule
from pipelines.sampling.schedules import schedule
from pipelines.sampling.step_cache import StepCache
from pipelines.specs.family import BetaSchedule
from tests.support.generation import demo_pipeline, generate_pixels, task


def counting(pipeline, passes):
    def run(**inputs):
        passes.append(1)
        return pipeline.diffusion.run(**inputs)

    return replace(pipeline, diffusion=replace(pipeline.diffusion, run=run))


@pytest.mark.parametrize("sampler", ["euler_a", "euler", "dpm++2m", "heun"])
@pytest.mark.slow
def test_it_runs_under_half_the_passes_and_is_closer_than_as_many_fewer_steps(sampler):
    fields = {"scheduler": SAMPLERS[sampler].scheduler, "cfg_scale": demo.DEFAULTS.cfg_scale}
    gains = []
    for seed, prompt in enumerate(["a purple triangle", "an orange square on black"]):
        work, images, passes = task(sampler, prompt=prompt, seed=seed, **fields), [], []
        for changes in ({"steps": 20}, {"steps": 20, "preset": "fast"}, {"steps": 9}):
            passes.append(counted := [])
            images.append(
                generate_pixels(counting(demo_pipeline(), counted), replace(work, **changes))
            )
        assert len(passes[1]) == len(passes[2]) <= 0.45 * len(passes[0])
        gains.append(psnr(images[1], images[0]) - psnr(images[2], images[0]))
    assert np.mean(gains) > 3


def passes_and_image(steps, preset):
    passes = []
    image = generate_pixels(counting(demo_pipeline(), passes), task(steps=steps, preset=preset))
    return len(passes), image


@pytest.mark.parametrize("steps", [1, 4])
def test_a_short_run_skips_nothing(steps):
    fast_passes, fast_image = passes_and_image(steps, "fast")
    exact_passes, exact_image = passes_and_image(steps, "exact")
    assert fast_passes == exact_passes and np.array_equal(fast_image, exact_image)


@pytest.mark.parametrize("steps", [8, 20, 250])
@pytest.mark.parametrize(
    "noise_schedule",
    [
        DiscreteNoiseSchedule(BetaSchedule()),
        DiscreteNoiseSchedule(BetaSchedule(), zero_snr=True),
        FlowNoiseSchedule(3),
    ],
)
def test_a_skipped_estimate_follows_the_trend_of_the_computed_ones(steps, noise_schedule):
    sigmas = schedule("simple", steps, noise_schedule, ())
    cache = StepCache(SamplerContext(sigmas, None, 0, noise_schedule))
    computed = []
    for sigma in sigmas[:-1]:
        truth = torch.tensor(math.asinh(sigma))  # an estimate that falls steadily
        estimate = cache.extrapolate(sigma)
        if estimate is None:
            cache.record(sigma, truth)
            computed.append(truth)
        elif len(computed) > 1:
            assert truth <= estimate < computed[-1]  # nearer than repeating the last, not past it
    assert 2 < len(computed) <= steps / 2
