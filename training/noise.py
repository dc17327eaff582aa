"""The demo model's noise schedule, and the target that its denoiser learns to predict."""

import torch
from torch import Tensor

_BETA_START = 0.00085
_BETA_END = 0.012
_TIMESTEPS = 1000

# v-prediction teaches a small network layout and color far sooner than epsilon does.
SCHEDULER_CONFIG = {
    "_class_name": "EulerDiscreteScheduler",
    "beta_start": _BETA_START,
    "beta_end": _BETA_END,
    "beta_schedule": "scaled_linear",
    "num_train_timesteps": _TIMESTEPS,
    "prediction_type": "v_prediction",
}

_BETAS = torch.linspace(_BETA_START**0.5, _BETA_END**0.5, _TIMESTEPS) ** 2
_ALPHAS_CUMPROD = (1 - _BETAS).cumprod(0).view(-1, 1, 1, 1)


def sample_timesteps(count: int) -> Tensor:
    """Return random timesteps that favor high noise, where the prompt has its effect."""
    return (torch.rand(count) ** 0.7 * _TIMESTEPS).long()


def add_noise(latents: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the noisy latents, and the velocity that the denoiser should predict from them."""
    alpha = _ALPHAS_CUMPROD[timesteps].sqrt()
    sigma = (1 - _ALPHAS_CUMPROD[timesteps]).sqrt()
    noise = torch.randn_like(latents)
    return alpha * latents + sigma * noise, alpha * noise - sigma * latents
