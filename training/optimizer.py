"""The training loop, with Muon for weight matrices and Adam for the other parameters."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange

_WARMUP_STEPS = 50
_WEIGHT_DECAY = 0.05


def orthogonalize(update: Tensor) -> Tensor:
    """Apply Muon's Newton-Schulz iteration (Jordan et al. 2024) to an update.

    `torch.optim.Muon` takes no convolutions and works in bfloat16, which is slow on most CPUs.
    """
    matrix = update.flatten(1)
    norm = matrix.norm()
    is_tall = matrix.shape[0] > matrix.shape[1]
    if is_tall:
        matrix = matrix.T
    matrix = matrix / (norm + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    if is_tall:
        matrix = matrix.T
    scale = 0.2 * max(matrix.shape) ** 0.5  # the size of a typical Adam update
    return torch.mul(matrix.reshape(update.shape), scale)


def _uses_muon(name: str, parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.shape[:2]) > 8 and "embeddings" not in name


@torch.no_grad()
def _muon_step(momenta: dict[nn.Parameter, Tensor], learning_rate: float) -> None:
    for weight, momentum in momenta.items():
        assert weight.grad is not None
        momentum.lerp_(weight.grad, 0.08)
        nesterov_update = weight.grad.lerp(momentum, 0.92)
        weight.mul_(1 - _WEIGHT_DECAY * learning_rate)
        weight.sub_(orthogonalize(nesterov_update), alpha=learning_rate)


def fit(
    name: str, model: nn.Module, batch_loss: Callable[[], Tensor], steps: int, peak_rate: float
) -> None:
    """Minimize `batch_loss`. The learning rate warms up, holds, and then decays to zero."""
    momenta = {
        parameter: torch.zeros_like(parameter)
        for key, parameter in model.named_parameters()
        if _uses_muon(key, parameter)
    }
    others = [parameter for parameter in model.parameters() if parameter not in momenta]
    adam = torch.optim.Adam([{"params": others}], betas=(0.9, 0.99))
    progress = trange(steps, desc=name, mininterval=10)
    for step in progress:
        warmup = (step + 1) / _WARMUP_STEPS
        decay = 1.5 * (1 - step / steps)
        learning_rate = peak_rate * min(warmup, 1, decay)
        adam.param_groups[0]["lr"] = learning_rate

        model.zero_grad()
        loss = batch_loss()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        _muon_step(momenta, learning_rate)
        progress.set_postfix(loss=loss.item(), refresh=False)
