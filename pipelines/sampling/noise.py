"""Each picture's own source of Gaussian noise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipelines.tasks import Rng

Noise = Callable[[], Tensor]

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


class Philox:
    """`torch.randn` as CUDA computes it, in the form A1111 and stable-diffusion.cpp use.

    Philox 4x32-10 (Salmon et al. 2011), keyed by the seed, on the counter (draw, 0, element, 0).
    """

    def __init__(self, seed: int, shape: tuple[int, ...]) -> None:
        self._seed, self._shape, self._draws = seed, shape, 0

    def __call__(self) -> Tensor:
        c: NDArray[Any] = np.arange(np.prod(self._shape), dtype=np.uint64)
        a, b, d = np.full_like(c, self._draws), np.zeros_like(c), np.zeros_like(c)
        self._draws += 1
        for turn in range(10):
            low_key = (self._seed + turn * _KEY_STEPS[0]) & _WORD
            high_key = ((self._seed >> 32) + turn * _KEY_STEPS[1]) & _WORD
            p, q = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
            a, b, c, d = (q >> 32) ^ b ^ low_key, q & _WORD, (p >> 32) ^ d ^ high_key, p & _WORD
        radius = np.sqrt(-2 * np.log((a + 0.5) / 2**32))
        normal = radius * np.sin(2 * np.pi * (b + 0.5) / 2**32)
        return torch.from_numpy(normal.astype(np.float32)).view(self._shape)


def noise_source(rng: Rng, seed: int, shape: tuple[int, ...]) -> Noise:
    if rng == "cuda":
        return Philox(seed, shape)
    return partial(torch.randn, shape, generator=torch.Generator().manual_seed(seed))
