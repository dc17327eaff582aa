"""Each task's own source of Gaussian noise, so that a seed's image ignores its batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipelines.tasks import Rng

Noise = Callable[[], Tensor]

_LOW_32_BITS = 0xFFFFFFFF
_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


class Philox:
    """Computes `torch.randn` as CUDA does, in the form that A1111 and stable-diffusion.cpp use.

    Philox 4x32-10 (Salmon et al. 2011), keyed by the seed, on the counter (draw, 0, element, 0).
    """

    def __init__(self, seed: int, shape: tuple[int, ...]) -> None:
        self._seed = seed
        self._shape = shape
        self._draws = 0

    def __call__(self) -> Tensor:
        """Return the next tensor of noise."""
        # The four words of each element's counter.
        c: NDArray[Any] = np.arange(np.prod(self._shape), dtype=np.uint64)
        a = np.full_like(c, self._draws)
        b = np.zeros_like(c)
        d = np.zeros_like(c)
        self._draws += 1
        for round_index in range(10):
            low_key = (self._seed + round_index * _KEY_STEPS[0]) & _LOW_32_BITS
            high_key = ((self._seed >> 32) + round_index * _KEY_STEPS[1]) & _LOW_32_BITS
            a_product = a * _MULTIPLIERS[0]
            c_product = c * _MULTIPLIERS[1]
            a = (c_product >> 32) ^ b ^ low_key
            b = c_product & _LOW_32_BITS
            c = (a_product >> 32) ^ d ^ high_key
            d = a_product & _LOW_32_BITS
        # Box-Muller, on the first two words.
        radius = np.sqrt(-2 * np.log((a + 0.5) / 2**32))
        normal = radius * np.sin(2 * np.pi * (b + 0.5) / 2**32)
        return torch.from_numpy(normal.astype(np.float32)).view(self._shape)


def noise_source(rng: Rng, seed: int, shape: tuple[int, ...]) -> Noise:
    """Return a function that draws a seed's successive noise tensors, always on the CPU."""
    if rng == "cuda":
        return Philox(seed, shape)
    return partial(torch.randn, shape, generator=torch.Generator().manual_seed(seed))
