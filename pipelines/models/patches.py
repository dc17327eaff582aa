"""For the transformers that take a latent as a sequence of 2x2 patches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def to_patches(latent: Tensor) -> Tensor:
    return functional.pixel_unshuffle(latent, 2).flatten(2).transpose(1, 2).contiguous()


def from_patches(patches: Tensor, like: Tensor) -> Tensor:
    grid = patches.transpose(1, 2).unflatten(2, (like.shape[2] // 2, like.shape[3] // 2))
    return functional.pixel_shuffle(grid, 2)


def flux_positions(latent: Tensor, context: Tensor) -> dict[str, Tensor]:
    """Each patch sits at (0, row, column), and every word at the origin."""
    sides = 1, latent.shape[2] // 2, latent.shape[3] // 2
    grid = torch.cartesian_prod(*(torch.arange(side, device=latent.device) for side in sides))
    return {"img_ids": grid, "txt_ids": grid.new_zeros(context.shape[1], 3)}


class ExactTime(nn.Module):
    """Gives a time embedding the fp32 values that its network has rounded to half precision."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.values: tuple[Tensor, ...] = ()

    def forward(self, *rounded: Any) -> Tensor:
        embedded: Tensor = self.embedding(*self.values, *rounded[len(self.values) :])
        return embedded.to(rounded[0].dtype)
