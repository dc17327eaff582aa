"""The noise levels that a model was trained on, and how sigma and timestep relate."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipelines.specs.family import BetaSchedule

Floats = NDArray[np.float64]

TIMESTEPS = 1000
_TIMES = np.arange(TIMESTEPS, dtype=float)
_LAST_SIGNAL = 4.8973451890853435e-08  # A1111's stand-in for zero, whose sigma would be infinite


class NoiseSchedule(ABC):
    """At each sigma, a latent is `signal(sigma)` times the picture plus sigma times the noise."""

    @abstractmethod
    def sigmas(self, timesteps: ArrayLike) -> Floats: ...

    @abstractmethod
    def timestep(self, sigma: float) -> float: ...

    @abstractmethod
    def signal(self, sigma: float) -> float: ...

    @property
    def lowest(self) -> float:
        return float(self.sigmas(0))

    @property
    def highest(self) -> float:
        return float(self.sigmas(TIMESTEPS - 1))


class DiscreteNoiseSchedule(NoiseSchedule):
    def __init__(self, betas: BetaSchedule, zero_snr: bool = False) -> None:
        roots = np.linspace(
            betas.start ** (1 / betas.root), betas.end ** (1 / betas.root), TIMESTEPS
        )
        signal = np.cumprod(1 - roots**betas.root)
        if zero_snr:  # Lin et al. 2023, algorithm 1
            root = np.sqrt(signal)
            signal = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
            signal[-1] = _LAST_SIGNAL
        self._log_sigmas = 0.5 * np.log((1 - signal) / signal)

    def sigmas(self, timesteps: ArrayLike) -> Floats:
        logs: Floats = np.interp(np.asarray(timesteps, float), _TIMES, self._log_sigmas)
        return np.exp(logs)

    def timestep(self, sigma: float) -> float:
        return float(np.interp(np.log(sigma), self._log_sigmas, _TIMES))

    def signal(self, sigma: float) -> float:
        return 1.0


class ContinuousNoiseSchedule(NoiseSchedule):
    """For models that are told their sigma itself, and have only a range (Karras et al. 2022)."""

    def __init__(self, lowest: float, highest: float) -> None:
        self._ends = np.log([lowest, highest])

    def sigmas(self, timesteps: ArrayLike) -> Floats:
        logs: Floats = np.interp(np.asarray(timesteps, float), _TIMES[[0, -1]], self._ends)
        return np.exp(logs)

    def timestep(self, sigma: float) -> float:
        return float(np.interp(np.log(sigma), self._ends, _TIMES[[0, -1]]))

    def signal(self, sigma: float) -> float:
        return 1.0


class FlowNoiseSchedule(NoiseSchedule):
    """A rectified flow, whose sigma is its time. Its equation has the same form as the others'."""

    def __init__(self, shift: float, last_sigma: float | None = None) -> None:
        self._shift, self.last_sigma = shift, last_sigma

    def sigmas(self, timesteps: ArrayLike) -> Floats:
        even: Floats = (np.asarray(timesteps, float) + 1) / TIMESTEPS
        return self._shift * even / (self._shift * even + 1 - even)

    def timestep(self, sigma: float) -> float:
        return TIMESTEPS * sigma / (sigma + self._shift * (1 - sigma)) - 1

    def signal(self, sigma: float) -> float:
        return 1 - sigma
