"""Generates a task with a `diffusers` pipeline, and compares."""

import math
from dataclasses import replace

import diffusers
import numpy as np
import torch

from benchmarks import reference
from benchmarks.reference import BETAS, psnr
from tests.support import tiny
from tests.support.generation import SAME, generate_pixels


def scheduler(name="EulerDiscrete", **options):
    usual = BETAS | {"timestep_spacing": "trailing", "steps_offset": 1}
    return getattr(diffusers, f"{name}Scheduler")(**usual | options)


def their_pipeline(name, sampler=None, kind=""):
    family = tiny.CONFIGS[name].family_name
    return reference.pipeline(family, tiny.networks(name), sampler or scheduler(), kind)


def their_image(pipeline, task, **arguments):
    usual = {
        "prompt": task.prompt,
        "negative_prompt": task.negative_prompt or None,
        "num_inference_steps": task.steps,
        "guidance_scale": task.cfg_scale,
        "generator": torch.Generator().manual_seed(task.seed),
    }
    if "image" not in arguments:
        usual |= {"width": task.width, "height": task.height}
    return np.asarray(pipeline(**usual | arguments).images[0])


def their_start(sampler, task, sigma):
    """Arguments that start at sigma times the noise, as we do; diffusers' schedulers vary."""
    generator = torch.Generator().manual_seed(task.seed)
    noise = torch.randn(1, 4, task.height // 8, task.width // 8, generator=generator)
    sampler.set_timesteps(task.steps)
    unit = float(sampler.init_noise_sigma)
    return {
        "latents": noise * sigma / (math.hypot(1, sigma) if unit == 1 else unit),
        "generator": generator,
    }


def assert_same_and_sensitive(pipeline, task, expected):
    """Random networks can ignore their input, so a changed word must break the match."""
    assert psnr(generate_pixels(pipeline, task), expected) >= SAME
    assert (
        psnr(
            generate_pixels(pipeline, replace(task, prompt=task.prompt.replace("red", "blue"))),
            expected,
        )
        < SAME
    )
