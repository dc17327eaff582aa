"""The noise levels that a model was trained on, and how sigma and timestep relate."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

TIMESTEPS = 1000
_TIMES = np.arange(TIMESTEPS, dtype=float)
_LAST_SIGNAL = 4.8973451890853435e-08  # A1111's stand-in for zero, whose sigma would be infinite


class NoiseLevels:
    def __init__(self, betas: tuple[float, float], zero_snr: bool = False) -> None:
        signal = np.cumprod(1 - np.linspace(betas[0] ** 0.5, betas[1] ** 0.5, TIMESTEPS) ** 2)
        if zero_snr:  # Lin et al. 2023, algorithm 1
            root = np.sqrt(signal)
            signal = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
            signal[-1] = _LAST_SIGNAL
        self._log_sigmas = 0.5 * np.log((1 - signal) / signal)
        self.lowest, self.highest = (float(sigma) for sigma in np.exp(self._log_sigmas[[0, -1]]))

    def sigmas(self, timesteps: ArrayLike) -> Floats:
        logs: Floats = np.interp(np.asarray(timesteps, float), _TIMES, self._log_sigmas)
        return np.exp(logs)

    def timestep(self, sigma: float) -> float:
        return float(np.interp(np.log(sigma), self._log_sigmas, _TIMES))
