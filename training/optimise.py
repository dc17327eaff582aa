"""The training loop: orthogonalised momentum for matrices, Adam for the rest."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange


def orthogonalise(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration (Jordan et al. 2024).

    `torch.optim.Muon` takes no convolutions and works in bfloat16, which is slow on most CPUs.
    """
    matrix = update.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = (matrix.T if tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    scale = 0.2 * max(matrix.shape) ** 0.5  # the size of a typical Adam update
    return scale * (matrix.T if tall else matrix).reshape(update.shape)  # type: ignore[no-any-return]


def fit(name: str, model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    momenta = {
        weight: torch.zeros_like(weight)
        for key, weight in model.named_parameters()
        if weight.ndim > 1 and min(weight.shape[:2]) > 8 and "embeddings" not in key
    }
    others = [parameter for parameter in model.parameters() if parameter not in momenta]
    adam = torch.optim.Adam([{"params": others}], betas=(0.9, 0.99))
    bar = trange(steps, desc=name, mininterval=10)
    for step in bar:
        now = rate * min((step + 1) / 50, 1, 1.5 * (1 - step / steps))
        adam.param_groups[0]["lr"] = now
        model.zero_grad()
        value = loss()
        torch.autograd.backward(value)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                assert weight.grad is not None
                momentum.lerp_(weight.grad, 0.08)
                weight.mul_(1 - 0.05 * now)
                weight.sub_(orthogonalise(weight.grad.lerp(momentum, 0.92)), alpha=now)
        bar.set_postfix(loss=value.item(), refresh=False)
