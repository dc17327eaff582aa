"""Samplers that remember nothing from one step to the next."""

import math

from torch import Tensor

from pipelines.sampling.base import SamplerContext, Sampling, euler_step


def euler(x: Tensor, run: SamplerContext) -> Sampling:
    """With eta above zero it is ancestral. In sigma space, DDIM is this very sampler."""
    for sigma, target in run.steps():
        low = run.sigma_down(sigma, target)
        x = run.add_noise(euler_step(x, (yield x, sigma), sigma, low), low, target)
    return x


def heun(x: Tensor, run: SamplerContext) -> Sampling:
    """Karras et al. 2022, algorithm 1."""
    for sigma, target in run.steps():
        slope = (x - (yield x, sigma)) / sigma
        if target > 0:
            trial = x + slope * (target - sigma)
            slope = (slope + (trial - (yield trial, target)) / target) / 2
        x = x + slope * (target - sigma)
    return x


def dpm2(x: Tensor, run: SamplerContext) -> Sampling:
    """The midpoint rule, with the midpoint taken in log sigma (Lu et al. 2022a)."""
    for sigma, target in run.steps():
        denoised = yield x, sigma
        if target == 0:
            return denoised
        middle = math.sqrt(sigma * target)
        trial = euler_step(x, denoised, sigma, middle)
        x = x + (trial - (yield trial, middle)) * ((target - sigma) / middle)
    return x


def dpmpp_2s_ancestral(x: Tensor, run: SamplerContext) -> Sampling:
    """DPM-Solver++(2S) (Lu et al. 2022b), with ancestral noise."""
    for sigma, target in run.steps():
        low = run.sigma_down(sigma, target)
        denoised = yield x, sigma
        if low > 0:
            middle = math.sqrt(sigma * low)
            denoised = yield euler_step(x, denoised, sigma, middle), middle
        x = run.add_noise(euler_step(x, denoised, sigma, low), low, target)
    return x


def dpmpp_sde(x: Tensor, run: SamplerContext) -> Sampling:
    """Stochastic DPM-Solver++(2S). Both halves of a step follow one Brownian path."""
    for sigma, target in run.steps():
        denoised = yield x, sigma
        if target == 0:
            return denoised
        middle = math.sqrt(sigma * target)
        early, late = run.noise(), run.noise()
        share = (sigma - middle) / (sigma - target)
        whole = math.sqrt(share) * early + math.sqrt(1 - share) * late
        low, fresh = run.ancestral_step(sigma, middle)
        denoised = yield euler_step(x, denoised, sigma, low) + fresh * early, middle
        low, fresh = run.ancestral_step(sigma, target)
        x = euler_step(x, denoised, sigma, low) + fresh * whole
    return x


def lcm(x: Tensor, run: SamplerContext) -> Sampling:
    """Multistep consistency sampling (Luo et al. 2023)."""
    for sigma, target in run.steps():
        x = run.add_noise((yield x, sigma), 0, target)
    return x


def tcd(x: Tensor, run: SamplerContext) -> Sampling:
    """Strategic stochastic sampling (Zheng et al. 2024, algorithm 4), with eta as its gamma."""
    for sigma, target in run.steps():
        timestep = max(0, round(run.noise_schedule.timestep(target))) if target > 0 else 0
        low = float(run.noise_schedule.sigmas(math.floor((1 - run.eta) * timestep)))
        x = euler_step(x, (yield x, sigma), sigma, low)
        if run.eta > 0:
            x = run.add_noise(x, low, target)
    return x
