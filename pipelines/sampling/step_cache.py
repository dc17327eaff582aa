"""The `fast` preset: the sampler takes all its steps, but the network runs in under half of them.

In the others, its estimate of the picture is extrapolated from its last two.
"""

import math

from torch import Tensor

from pipelines.sampling.base import SamplerContext
from pipelines.sampling.noise_schedule import FlowNoiseSchedule

_SHARE, _FEWEST = 0.45, 4  # of the steps, for which the network runs
_DAMPING = 0.6  # the estimate settles as the noise falls, so a straight line overshoots
_FIRST_GAP, _LAST_GAP = 0.6, 0.7  # against the others


def computed_steps(run: SamplerContext) -> list[int]:
    """Evenly spaced in the root of sigma. A flow's schedule already leans as its model needs."""
    steps = len(run.sigmas) - 1
    count = min(steps, max(_FEWEST, int(steps * _SHARE)))
    flows = isinstance(run.noise_schedule, FlowNoiseSchedule)
    left = [steps - i if flows else math.sqrt(sigma) for i, sigma in enumerate(run.sigmas)]
    chosen = [0]
    for more in range(count - 1, 0, -1):
        gap = left[chosen[-1]] / (more + _LAST_GAP) * (_FIRST_GAP if len(chosen) == 1 else 1)
        aim, possible = left[chosen[-1]] - gap, range(chosen[-1] + 1, steps - more + 1)
        chosen.append(min((abs(left[step] - aim), step) for step in possible)[1])
    return chosen


class StepCache:
    def __init__(self, run: SamplerContext) -> None:
        self._computed = set(computed_steps(run))
        self._known: dict[int, tuple[float, Tensor]] = {}  # by step, for the last two

    def note(self, step: int, sigma: float, estimate: Tensor) -> None:
        self._known[step] = math.asinh(sigma), estimate
        self._known = dict(list(self._known.items())[-2:])

    def at(self, step: int, sigma: float) -> Tensor | None:
        """None where the network must run."""
        if step in self._computed or not self._known:
            return None
        *earlier, (level, estimate) = self._known.values()
        if not earlier or earlier[0][0] == level:
            return estimate
        reach = (math.asinh(sigma) - level) / (level - earlier[0][0])
        return estimate + (estimate - earlier[0][1]) * (_DAMPING * reach)
