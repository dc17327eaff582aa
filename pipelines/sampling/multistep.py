"""Samplers that reuse earlier steps' estimates. `h` is a step's length in log sigma."""

import math
from typing import NamedTuple

from torch import Tensor

from pipelines.sampling.base import Evaluation, SamplerContext, Sampling, euler_step
from pipelines.sampling.noise_schedule import FlowNoiseSchedule

_ADAMS_BASHFORTH = (
    (1,),
    (3 / 2, -1 / 2),
    (23 / 12, -16 / 12, 5 / 12),
    (55 / 24, -59 / 24, 37 / 24, -9 / 24),
)


class _PastStep(NamedTuple):
    denoised: Tensor
    h: float


def sample_dpmpp_2m(x: Tensor, context: SamplerContext) -> Sampling:
    """DPM-Solver++(2M) (Lu et al. 2022b). With eta above zero it is the midpoint SDE solver."""
    last: _PastStep | None = None
    for step, (sigma, next_sigma) in enumerate(context.steps()):
        denoised = yield Evaluation(x, sigma, step, next_sigma)
        if next_sigma == 0:
            return denoised
        h = math.log(sigma / next_sigma)
        estimate = denoised
        if last is not None:
            estimate = denoised + (denoised - last.denoised) * (h / last.h / 2)
        x = estimate + (x - estimate) * math.exp(-h * (1 + context.eta))
        x = context.renoise(x, next_sigma * math.sqrt(-math.expm1(-2 * h * context.eta)))
        last = _PastStep(denoised, h)
    return x


def sample_dpmpp_2m_v2(x: Tensor, context: SamplerContext) -> Sampling:
    """stable-diffusion.cpp's variant of 2M, which averages the lengths of the last two steps.

    On a flow the estimate is weighted by this step's length alone. A flow's last steps lengthen so
    quickly that the average would drop part of the signal, and wash the image out.
    """
    is_flow = isinstance(context.noise_schedule, FlowNoiseSchedule)
    last: _PastStep | None = None
    for step, (sigma, next_sigma) in enumerate(context.steps()):
        denoised = yield Evaluation(x, sigma, step, next_sigma)
        if next_sigma == 0:
            return denoised
        h = math.log(sigma / next_sigma)
        last = last or _PastStep(denoised, h)
        estimate = denoised + (denoised - last.denoised) * (min(h, last.h) / max(h, last.h) / 2)
        h_estimate = h if is_flow else (h + last.h) / 2
        x = x * (next_sigma / sigma) - estimate * math.expm1(-h_estimate)
        last = _PastStep(denoised, h)
    return x


def sample_dpmpp_3m_sde(x: Tensor, context: SamplerContext) -> Sampling:
    """DPM-Solver++(3M) for the SDE, from the estimate's first two divided differences."""
    last: _PastStep | None = None
    oldest: _PastStep | None = None
    for step, (sigma, next_sigma) in enumerate(context.steps()):
        denoised = yield Evaluation(x, sigma, step, next_sigma)
        if next_sigma == 0:
            return denoised
        h = math.log(sigma / next_sigma)
        h_eta = h * (1 + context.eta)
        x = denoised + (x - denoised) * math.exp(-h_eta)
        if last is not None:
            phi = math.expm1(-h_eta) / h_eta + 1
            slope = (denoised - last.denoised) * (h / last.h)
            if oldest is not None:
                last_slope = (last.denoised - oldest.denoised) * (h / oldest.h)
                curvature = (slope - last_slope) * (h / (last.h + oldest.h))
                slope = slope + curvature * (last.h / h)
                x = x - curvature * (phi / h_eta - 0.5)
            x = x + slope * phi
        x = context.renoise(x, next_sigma * math.sqrt(-math.expm1(-2 * h * context.eta)))
        oldest = last
        last = _PastStep(denoised, h)
    return x


def sample_unipc(x: Tensor, context: SamplerContext) -> Sampling:
    """UniPC (Zhao et al. 2023), of second order, with B(h) = exp(h) - 1.

    Each step's evaluation also corrects the step before it.
    """
    denoised = yield Evaluation(x, context.sigmas[0], 0, context.sigmas[1])
    last: _PastStep | None = None
    for step, (sigma, next_sigma) in enumerate(context.steps()):
        if next_sigma == 0:
            break
        h = math.log(sigma / next_sigma)
        gain = -math.expm1(-h)
        first_order = euler_step(x, denoised, sigma, next_sigma)
        following = Evaluation(first_order, next_sigma, step + 1, context.sigmas[step + 2])
        if last is None:
            next_denoised = yield following
            correction = (next_denoised - denoised) / 2
        else:
            ratio = -last.h / h
            trend = (last.denoised - denoised) / ratio
            next_denoised = yield following._replace(x=first_order + trend * (gain / 2))
            # The two weights that make the corrector exact for a quadratic.
            phi = gain / h - 1
            total = -phi / gain
            moment = 2 * (phi / h + 0.5) / gain
            trend_weight = (total - moment) / (1 - ratio)
            correction = trend * trend_weight + (next_denoised - denoised) * (total - trend_weight)
        x = first_order + correction * gain
        last = _PastStep(denoised, h)
        denoised = next_denoised
    return denoised


def sample_ipndm(x: Tensor, context: SamplerContext, uneven: bool = False) -> Sampling:
    """iPNDM (Zhang and Chen 2022): Adams-Bashforth, up to fourth order.

    `uneven` is stable-diffusion.cpp's "v" form, whose second step allows for its length.
    """
    slopes: list[Tensor] = []  # newest first
    for step, (sigma, next_sigma) in enumerate(context.steps()):
        denoised = yield Evaluation(x, sigma, step, next_sigma)
        slopes = [(x - denoised) / sigma, *slopes[:3]]
        weights: tuple[float, ...] = _ADAMS_BASHFORTH[len(slopes) - 1]
        if uneven and step == 1:
            growth = (next_sigma - sigma) / (sigma - context.sigmas[0])
            weights = (1 + growth / 2, -growth / 2)
        for weight, slope in zip(weights, slopes, strict=True):
            x = x + slope * (weight * (next_sigma - sigma))
    return x
