"""Helpers for the transformers that take a latent as a sequence of 2x2 patches."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional


def to_patches(latent: Tensor) -> Tensor:
    """Pack [batch, channels, height, width] into [batch, patches, 4 * channels]."""
    return functional.pixel_unshuffle(latent, 2).flatten(2).transpose(1, 2).contiguous()


def from_patches(patches: Tensor, like: Tensor) -> Tensor:
    """Unpack patches into a latent with the height and width of `like`."""
    grid = patches.transpose(1, 2).unflatten(2, (like.shape[2] // 2, like.shape[3] // 2))
    return functional.pixel_shuffle(grid, 2)


class Fp32TimeEmbedding(nn.Module):
    """Gives a time embedding the fp32 values that its network has rounded to half precision.

    The denoiser sets `values` before each pass, and they replace the first arguments.
    """

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.values: tuple[Tensor, ...] = ()

    def forward(self, *rounded: Any) -> Tensor:
        embedded: Tensor = self.embedding(*self.values, *rounded[len(self.values) :])
        return embedded.to(rounded[0].dtype)
