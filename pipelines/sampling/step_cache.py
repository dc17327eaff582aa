"""The `fast` preset: the sampler takes all its steps, but the denoiser runs in under half of them.

In the others, the denoised estimate is extrapolated from the last two that were computed.
"""

import math
from typing import NamedTuple

from torch import Tensor

from pipelines.sampling.base import SamplerContext
from pipelines.sampling.noise_schedule import FlowNoiseSchedule

_COMPUTED_FRACTION = 0.45
_MIN_COMPUTED_STEPS = 4
_DAMPING = 0.6  # the estimate settles as the noise falls, so a straight line overshoots
# The first and last gaps between computed steps, relative to the others.
_FIRST_GAP = 0.6
_LAST_GAP = 0.7


def computed_steps(context: SamplerContext) -> list[int]:
    """Return the steps in which the denoiser runs, evenly spaced in the square root of sigma."""
    steps = context.num_steps
    count = min(steps, max(_MIN_COMPUTED_STEPS, int(steps * _COMPUTED_FRACTION)))
    distance_left = [math.sqrt(sigma) for sigma in context.sigmas]
    if isinstance(context.noise_schedule, FlowNoiseSchedule):
        # A flow's schedule is already shifted as its model needs, so its steps count equally.
        distance_left = list(range(steps, -1, -1))

    chosen = [0]
    for remaining in range(count - 1, 0, -1):
        gap = distance_left[chosen[-1]] / (remaining + _LAST_GAP)
        if len(chosen) == 1:
            gap *= _FIRST_GAP
        target = distance_left[chosen[-1]] - gap
        candidates = range(chosen[-1] + 1, steps - remaining + 1)
        misses = {step: abs(distance_left[step] - target) for step in candidates}
        chosen.append(min(misses, key=misses.__getitem__))
    return chosen


class _Estimate(NamedTuple):
    level: float  # asinh(sigma), in which estimates are extrapolated
    denoised: Tensor


class StepCache:
    """Stands in for the denoiser at the noise levels where it is skipped.

    It goes by sigma, not by the sampler's step. The evaluation that ends one of Heun's steps is at
    the same noise level as the one that starts the next, so both are computed or neither is.
    """

    def __init__(self, context: SamplerContext) -> None:
        self._sigmas = context.sigmas
        self._computed = set(computed_steps(context))
        self._estimates: dict[int, _Estimate] = {}  # for the last two computed intervals

    def _interval(self, sigma: float) -> int:
        """Return the index of the last sigma of the schedule that is at or above this one."""
        return sum(boundary >= sigma * (1 - 1e-9) for boundary in self._sigmas[1:])

    def record(self, sigma: float, denoised: Tensor) -> None:
        """Remember an estimate that the denoiser computed."""
        self._estimates[self._interval(sigma)] = _Estimate(math.asinh(sigma), denoised)
        self._estimates = dict(list(self._estimates.items())[-2:])

    def extrapolate(self, sigma: float) -> Tensor | None:
        """Return the estimate at `sigma`, or None if the denoiser must run there."""
        if self._interval(sigma) in self._computed or not self._estimates:
            return None
        estimates = list(self._estimates.values())
        older, newer = estimates[0], estimates[-1]
        if older.level == newer.level:
            return newer.denoised
        distance = (math.asinh(sigma) - newer.level) / (newer.level - older.level)
        return newer.denoised + (newer.denoised - older.denoised) * (_DAMPING * distance)
