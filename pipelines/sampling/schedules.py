"""Schedules: the decreasing sigmas that a sampler steps through. `n` is the number of steps."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import betaincinv

from pipelines.sampling.noise_schedule import TIMESTEPS, Floats, FlowNoiseSchedule, NoiseSchedule

_LAST_TIMESTEP = TIMESTEPS - 1
_LCM_STRIDE = 20  # consistency models are distilled on every twentieth timestep

# GITS (Chen et al. 2024) at coefficient 1.2, for 2 to 20 steps: the timesteps between the first
# and the last, in hundredths of the time range.
_GITS_TIMESTEPS = (
    (29,),
    (49, 18),
    (61, 33, 11),
    (66, 42, 21, 6),
    (83, 57, 34, 15, 3),
    (83, 62, 42, 23, 8, 1),
    (83, 62, 45, 29, 15, 6, 1),
    (83, 66, 50, 34, 21, 11, 4, 1),
    (83, 66, 51, 38, 27, 17, 9, 4, 1),
    (83, 67, 54, 42, 30, 21, 13, 7, 3, 1),
    (83, 68, 56, 45, 34, 25, 17, 11, 6, 3, 1),
    (86, 71, 61, 49, 38, 29, 21, 15, 10, 6, 3, 1),
    (86, 71, 62, 50, 40, 31, 23, 17, 12, 8, 5, 3, 1),
    (88, 78, 68, 58, 48, 38, 30, 23, 17, 12, 8, 5, 3, 1),
    (88, 78, 68, 58, 48, 38, 30, 23, 17, 13, 9, 6, 4, 2, 1),
    (88, 78, 68, 58, 48, 38, 30, 23, 17, 13, 10, 7, 5, 3, 2, 1),
    (88, 78, 68, 59, 50, 41, 33, 26, 20, 15, 11, 8, 6, 4, 3, 2, 1),
    (88, 78, 68, 59, 50, 42, 34, 27, 21, 16, 12, 9, 7, 5, 4, 3, 2, 1),
    (88, 78, 68, 59, 50, 42, 34, 27, 21, 17, 13, 10, 8, 6, 5, 4, 3, 2, 1),
)


def _linspace(start: float, stop: float, n: int) -> Floats:
    return np.linspace(start, stop, n, dtype=np.float64)


def _resample(table: Sequence[float] | Floats, n: int) -> Floats:
    """Resample a table of sigmas log-linearly. Its last entry stands for the final zero."""
    return np.exp(np.interp(np.arange(n) / n, _linspace(0, 1, len(table)), np.log(table)))


def _discrete(n: int, noise_schedule: NoiseSchedule) -> Floats:
    return noise_schedule.sigmas(_linspace(_LAST_TIMESTEP, 0, n))


def _karras(n: int, noise_schedule: NoiseSchedule) -> Floats:
    """Karras et al. 2022, equation 5."""
    rho = 7
    start = noise_schedule.sigma_max ** (1 / rho)
    stop = noise_schedule.sigma_min ** (1 / rho)
    return _linspace(start, stop, n) ** rho


def _exponential(n: int, noise_schedule: NoiseSchedule) -> Floats:
    return np.exp(_linspace(np.log(noise_schedule.sigma_max), np.log(noise_schedule.sigma_min), n))


def _gits(n: int, noise_schedule: NoiseSchedule) -> Floats:
    inner = _GITS_TIMESTEPS[min(max(n, 2), 20) - 2]
    timesteps = np.array([100, *inner, 0]) * _LAST_TIMESTEP / 100
    return _resample(noise_schedule.sigmas(timesteps), n)


def _sgm_uniform(n: int, noise_schedule: NoiseSchedule) -> Floats:
    return _discrete(n + 1, noise_schedule)[:-1]


def _simple(n: int, noise_schedule: NoiseSchedule) -> Floats:
    if not isinstance(noise_schedule, FlowNoiseSchedule):
        return noise_schedule.sigmas(_LAST_TIMESTEP - np.arange(n) * TIMESTEPS // n)
    sigmas = noise_schedule.sigmas(_LAST_TIMESTEP - np.arange(n) * TIMESTEPS / n)
    if noise_schedule.last_sigma and n > 1:
        sigmas = 1 - (1 - sigmas) * (1 - noise_schedule.last_sigma) / (1 - float(sigmas[-1]))
    return sigmas


def _smoothstep(n: int, noise_schedule: NoiseSchedule) -> Floats:
    u = 1 - np.arange(n) / n
    return noise_schedule.sigmas(np.floor(u * u * (3 - 2 * u) * _LAST_TIMESTEP + 0.5))


def _kl_optimal(n: int, noise_schedule: NoiseSchedule) -> Floats:
    """Sabour et al. 2024, theorem 3.1."""
    angles = _linspace(np.arctan(noise_schedule.sigma_max), np.arctan(noise_schedule.sigma_min), n)
    return np.tan(angles)


def _lcm(n: int, noise_schedule: NoiseSchedule) -> Floats:
    strides = np.arange(n) * (TIMESTEPS // _LCM_STRIDE) // n
    return noise_schedule.sigmas(_LAST_TIMESTEP - strides * _LCM_STRIDE)


def _beta(n: int, noise_schedule: NoiseSchedule) -> Floats:
    """Lee et al. 2024, spread over sigma as A1111 and diffusers spread it."""
    if isinstance(noise_schedule, FlowNoiseSchedule):
        # Over timesteps, as ComfyUI does, so that the flow's shift applies.
        times = betaincinv(0.6, 0.6, 1 - np.arange(n) / n)
        return noise_schedule.sigmas(np.rint(times * _LAST_TIMESTEP))
    quantiles: Floats = betaincinv(0.6, 0.6, _linspace(1, 0, n))
    sigma_range = noise_schedule.sigma_max - noise_schedule.sigma_min
    return noise_schedule.sigma_min + quantiles * sigma_range


_SCHEDULES: dict[str, Callable[[int, NoiseSchedule], Floats]] = {
    "discrete": _discrete,
    "normal": _discrete,
    "karras": _karras,
    "exponential": _exponential,
    "gits": _gits,
    "sgm_uniform": _sgm_uniform,
    "simple": _simple,
    "smoothstep": _smoothstep,
    "kl_optimal": _kl_optimal,
    "lcm": _lcm,
    "beta": _beta,
}


def schedule(
    name: str,
    steps: int,
    noise_schedule: NoiseSchedule,
    ays: Sequence[float],
    last: int | None = None,
) -> list[float]:
    """Return the sigmas of `steps` steps, or of their `last` few, and a final zero.

    `ays` is the model's Align Your Steps table, which only that schedule reads.
    """
    sigmas = _resample(ays, steps) if name == "ays" else _SCHEDULES[name](steps, noise_schedule)
    # Schedules on whole timesteps repeat some when the steps are many; samplers divide by the gap.
    distinct = set(sigmas[-(last or steps) :].tolist())
    return [*sorted(distinct, reverse=True), 0.0]
