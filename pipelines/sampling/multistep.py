"""Samplers that reuse earlier steps' estimates. `h` is a step's length in log sigma."""

import math

from torch import Tensor

from pipelines.sampling.base import SamplerContext, Sampling, euler_step

_ADAMS_BASHFORTH = (
    (1,),
    (3 / 2, -1 / 2),
    (23 / 12, -16 / 12, 5 / 12),
    (55 / 24, -59 / 24, 37 / 24, -9 / 24),
)


def dpmpp_2m(x: Tensor, run: SamplerContext) -> Sampling:
    """DPM-Solver++(2M) (Lu et al. 2022b). With eta above zero it is the midpoint SDE solver."""
    before: tuple[Tensor, float] | None = None
    for sigma, target in run.steps():
        denoised = yield x, sigma
        if target == 0:
            return denoised
        h = math.log(sigma / target)
        estimate = denoised + (denoised - before[0]) * (h / before[1] / 2) if before else denoised
        x = estimate + (x - estimate) * math.exp(-h * (1 + run.eta))
        x = run.renoise(x, target * math.sqrt(-math.expm1(-2 * h * run.eta)))
        before = denoised, h
    return x


def dpmpp_2m_v2(x: Tensor, run: SamplerContext) -> Sampling:
    """stable-diffusion.cpp's variant of 2M, which averages the lengths of the last two steps."""
    before: tuple[Tensor, float] | None = None
    for sigma, target in run.steps():
        denoised = yield x, sigma
        if target == 0:
            return denoised
        h = math.log(sigma / target)
        older, older_h = before or (denoised, h)
        estimate = denoised + (denoised - older) * (min(h, older_h) / max(h, older_h) / 2)
        x = x * (target / sigma) - estimate * math.expm1(-(h + older_h) / 2)
        before = denoised, h
    return x


def dpmpp_3m_sde(x: Tensor, run: SamplerContext) -> Sampling:
    """DPM-Solver++(3M) for the SDE, from the estimate's first two divided differences."""
    history: list[tuple[Tensor, float]] = []  # newest first
    for sigma, target in run.steps():
        denoised = yield x, sigma
        if target == 0:
            return denoised
        h = math.log(sigma / target)
        decay = h * (1 + run.eta)
        x = denoised + (x - denoised) * math.exp(-decay)
        if history:
            last, last_h = history[0]
            first_weight = math.expm1(-decay) / decay + 1
            slope = (denoised - last) * (h / last_h)
            if len(history) == 2:
                oldest, oldest_h = history[1]
                bend = (slope - (last - oldest) * (h / oldest_h)) * (h / (last_h + oldest_h))
                slope = slope + bend * (last_h / h)
                x = x - bend * (first_weight / decay - 0.5)
            x = x + slope * first_weight
        x = run.renoise(x, target * math.sqrt(-math.expm1(-2 * h * run.eta)))
        history = [(denoised, h), *history[:1]]
    return x


def unipc(x: Tensor, run: SamplerContext) -> Sampling:
    """UniPC (Zhao et al. 2023), of second order, with B(h) = exp(h) - 1."""
    denoised = yield x, run.sigmas[0]
    before: tuple[Tensor, float] | None = None
    for sigma, target in run.steps():
        if target == 0:
            break
        h = math.log(sigma / target)
        gain = -math.expm1(-h)
        base = euler_step(x, denoised, sigma, target)
        if before is None:
            latest = yield base, target
            correction = (latest - denoised) / 2
        else:
            ratio = -before[1] / h
            trend = (before[0] - denoised) / ratio
            latest = yield base + trend * (gain / 2), target
            # The two weights that make the corrector exact for a quadratic.
            phi = gain / h - 1
            total, moment = -phi / gain, 2 * (phi / h + 0.5) / gain
            trend_weight = (total - moment) / (1 - ratio)
            correction = trend * trend_weight + (latest - denoised) * (total - trend_weight)
        x, before, denoised = base + correction * gain, (denoised, h), latest
    return denoised


def ipndm(x: Tensor, run: SamplerContext, uneven: bool = False) -> Sampling:
    """iPNDM (Zhang and Chen 2022): Adams-Bashforth, up to fourth order.

    `uneven` is stable-diffusion.cpp's "v" form, whose second step allows for its length.
    """
    slopes: list[Tensor] = []  # newest first
    for sigma, target in run.steps():
        slopes = [(x - (yield x, sigma)) / sigma, *slopes[:3]]
        weights: tuple[float, ...] = _ADAMS_BASHFORTH[len(slopes) - 1]
        if uneven and len(slopes) == 2:
            growth = (target - sigma) / (sigma - run.sigmas[0])
            weights = (1 + growth / 2, -growth / 2)
        for weight, slope in zip(weights, slopes, strict=True):
            x = x + slope * (weight * (target - sigma))
    return x
