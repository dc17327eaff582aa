"""3x3 convolution as Winograd F(4x4, 3x3) (Lavin and Gray 2016): a quarter of the multiplications.

Each transform is one matrix product over channels-last tiles. All of it is fp32, because the
transforms amplify rounding errors too much for half precision.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

TILES_AT_ONCE = 512  # enough rows for a fast product, few enough to stay in cache


def _on_both_axes(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


_POINTS = (0, 1, -1, 2, -2)  # and infinity
_INPUT = _on_both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_WEIGHT = _on_both_axes(
    [[1 / d, p / d, p * p / d] for p, d in zip(_POINTS, (4, -6, -6, 24, 24), strict=True)]
    + [[0, 0, 1]]
)
_OUTPUT = _on_both_axes([[*(p**power for p in _POINTS), power == 3] for power in range(4)])
_REACHES_EVERY_OUTPUT = 7  # the point (1, 1), whose column of _OUTPUT is all ones


def is_faster(shape: tuple[int, ...], x: Tensor) -> bool:
    """Say whether Winograd beats the direct convolution for a weight of this shape.

    Thin layers lose the gain in the transforms, and small images in reading the larger weights.
    """
    return min(shape[:2]) >= 64 and x.shape[2] * x.shape[3] >= 256


def is_faster_for_one_call(x: Tensor) -> bool:
    """Say whether it is worth transforming the weight only to throw the result away."""
    return x.shape[0] * x.shape[2] * x.shape[3] >= 2048


def transformed_bytes(weight: Tensor) -> int:
    """Return the size of a transformed weight, which has 36 fp32 values for every 9."""
    return weight.numel() * 4 * torch.float32.itemsize


def transform_weight(weight: Tensor) -> Tensor:
    """Transform a weight of shape [out, in, 3, 3] into [36, in, out]."""
    outputs, inputs = weight.shape[:2]
    taps = weight.reshape(outputs * inputs, 9).float()
    return (_WEIGHT @ taps.T).view(36, outputs, inputs).transpose(1, 2).contiguous()


def convolve(x: Tensor, transformed: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with a transformed weight, stride 1 and padding 1. The result is channels-last."""
    batch, inputs, height, width = x.shape
    outputs = transformed.shape[2]
    down, across = math.ceil(height / 4), math.ceil(width / 4)  # in tiles
    pixels = x.permute(0, 2, 3, 1)
    result = x.new_empty(batch, down, 4, across, 4, outputs)
    band = max(1, TILES_AT_ONCE // across)
    images = max(1, band // down)
    for first in range(0, batch, images):
        for top in range(0, down, band):
            start, stop = 4 * top - 1, 4 * min(top + band, down) + 1
            margins = (0, 0, 1, 4 * across + 1 - width, max(0, -start), max(0, stop - height))
            strip = functional.pad(pixels[first : first + images, max(0, start) : stop], margins)
            tiles = strip.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
            spectra = (_INPUT @ tiles.reshape(36, -1)).view(36, -1, inputs)
            products = torch.bmm(spectra, transformed)
            if bias is not None:
                products[_REACHES_EVERY_OUTPUT] += bias
            blocks = (_OUTPUT @ products.view(36, -1)).view(4, 4, *tiles.shape[2:5], outputs)
            result[first : first + images, top : top + band] = blocks.permute(2, 3, 0, 4, 1, 5)
    whole = result.view(batch, 4 * down, 4 * across, outputs)
    return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2)
