from dataclasses import replace

import numpy as np
import pytest

from benchmarks.reference import psnr
from pipelines.checkpoints import demo
from pipelines.sampling.base import SamplerContext
from pipelines.sampling.names import SAMPLERS
from pipelines.sampling.noise_schedule import DiscreteNoiseSchedule, FlowNoiseSchedule
from pipelines.sampling.schedules import schedule
from pipelines.sampling.step_cache import computed_steps
from tests.support.drawing import demo_pipeline, draw, task


def counting(pipeline, passes):
    def run(**inputs):
        passes.append(1)
        return pipeline.diffusion.run(**inputs)

    return replace(pipeline, diffusion=replace(pipeline.diffusion, run=run))


@pytest.mark.parametrize("sampler", ["euler_a", "euler", "dpm++2m", "heun"])
def test_it_runs_under_half_the_passes_and_is_closer_than_as_many_fewer_steps(sampler):
    fields = {"scheduler": SAMPLERS[sampler].scheduler, "cfg_scale": demo.DEFAULTS.cfg_scale}
    gains = []
    for seed, prompt in enumerate(["a purple triangle", "an orange square on black"]):
        work, pictures, passes = task(sampler, prompt=prompt, seed=seed, **fields), [], []
        for changes in ({"steps": 20}, {"steps": 20, "preset": "fast"}, {"steps": 9}):
            passes.append(counted := [])
            pictures.append(draw(counting(demo_pipeline(), counted), replace(work, **changes)))
        assert len(passes[1]) == len(passes[2]) <= 0.45 * len(passes[0])
        gains.append(psnr(pictures[1], pictures[0]) - psnr(pictures[2], pictures[0]))
    assert np.mean(gains) > 3


@pytest.mark.parametrize("steps", [1, 2, 4, 5, 11, 20, 250])
def test_the_first_step_and_at_least_four_are_computed(steps):
    family = demo_pipeline().model.family
    for noise_schedule in (
        DiscreteNoiseSchedule(family.noise, False),
        DiscreteNoiseSchedule(family.noise, True),
        FlowNoiseSchedule(3),
    ):
        sigmas = schedule("simple", steps, noise_schedule, None, steps)
        chosen = computed_steps(SamplerContext(sigmas, None, 0, noise_schedule))
        assert chosen[0] == 0 and chosen == sorted(set(chosen)) and chosen[-1] < steps
        assert len(chosen) == {11: 4, 20: 9, 250: 112}.get(steps, min(steps, 4))
