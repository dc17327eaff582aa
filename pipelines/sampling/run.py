"""What a sampler is: a generator that yields `(x, sigma)` and is sent the denoised latent."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from pipelines.sampling.levels import NoiseLevels
from pipelines.sampling.noise import Noise

Sampling = Generator[tuple[Tensor, float], Tensor, Tensor]


@dataclass(frozen=True)
class Run:
    sigmas: list[float]  # strictly falling, to zero
    noise: Noise
    eta: float
    levels: NoiseLevels

    def steps(self) -> Iterator[tuple[float, float]]:
        return pairwise(self.sigmas)

    def split(self, sigma: float, target: float) -> tuple[float, float]:
        """An ancestral step: how low to go, and how much fresh noise leads back to the target."""
        fresh = min(target, self.eta * target * math.sqrt(1 - (target / sigma) ** 2))
        return math.sqrt(target**2 - fresh**2), fresh

    def renoise(self, x: Tensor, amount: float) -> Tensor:
        return x + amount * self.noise() if amount > 0 else x


Sampler = Callable[[Tensor, Run], Sampling]


def descend(x: Tensor, denoised: Tensor, sigma: float, target: float) -> Tensor:
    """A first-order step, which is the same for Euler, DDIM and DPM-Solver++."""
    return denoised + (x - denoised) * (target / sigma)
