"""What a sampler is: a generator that yields `(x, sigma)` and is sent the denoised latent."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor

from pipelines.sampling.noise import Noise
from pipelines.sampling.noise_schedule import FlowNoiseSchedule, NoiseSchedule

Sampling = Generator[tuple[Tensor, float], Tensor, Tensor]

_LEAST_SIGNAL = 1e-4  # a flow starts with none


@dataclass(frozen=True)
class SamplerContext:
    sigmas: list[float]  # strictly falling, to zero
    noise: Noise
    eta: float
    noise_schedule: NoiseSchedule

    def steps(self) -> Iterator[tuple[float, float]]:
        return pairwise(self.sigmas)

    def ancestral_step(self, sigma: float, target: float) -> tuple[float, float]:
        """An ancestral step: how low to go, and how much fresh noise leads back to the target."""
        fresh = min(target, self.eta * target * math.sqrt(1 - (target / sigma) ** 2))
        return math.sqrt(target**2 - fresh**2), fresh

    def sigma_down(self, sigma: float, target: float) -> float:
        """How low an ancestral step goes. A flow's is ComfyUI's and stable-diffusion.cpp's."""
        if isinstance(self.noise_schedule, FlowNoiseSchedule):
            return target * (1 + (target / sigma - 1) * self.eta)
        return self.ancestral_step(sigma, target)[0]

    def add_noise(self, x: Tensor, low: float, target: float) -> Tensor:
        """Back from `low` to `target`, with fresh noise."""
        if low >= target:
            return x
        fading = self.noise_schedule.signal(target) / self.noise_schedule.signal(low)
        return self.renoise(x * fading, math.sqrt(target**2 - (low * fading) ** 2))

    def renoise(self, x: Tensor, amount: float) -> Tensor:
        return x + amount * self.noise() if amount > 0 else x


Sampler = Callable[[Tensor, SamplerContext], Sampling]


def euler_step(x: Tensor, denoised: Tensor, sigma: float, target: float) -> Tensor:
    """A first-order step, which is the same for Euler, DDIM and DPM-Solver++."""
    return denoised + (x - denoised) * (target / sigma)


def at_full_signal(sampler: Sampler) -> Sampler:
    """Lets a sampler that takes the signal for constant run a flow, by dividing the signal out."""

    def adapted(x: Tensor, run: SamplerContext) -> Sampling:
        if not isinstance(run.noise_schedule, FlowNoiseSchedule):
            return (yield from sampler(x, run))
        ratios = [sigma / max(1 - sigma, _LEAST_SIGNAL) for sigma in run.sigmas]
        falling = sorted(set(ratios), reverse=True)
        sampling = sampler(x * (1 + falling[0]), replace(run, sigmas=falling))
        try:
            x, ratio = next(sampling)
            while True:
                x, ratio = sampling.send((yield x / (1 + ratio), ratio / (1 + ratio)))
        except StopIteration as end:
            latent: Tensor = end.value
            return latent

    return adapted
