"""Convolution as a matrix product over copies of its windows (im2col), a band of rows at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

VALUES_AT_ONCE = 2**24


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Compute `conv2d`, copying at most about `VALUES_AT_ONCE` values at a time."""
    if any(padding):
        x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis, (side, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True)):
        x = x.unfold(2 + axis, (side - 1) * gap + 1, step)[..., ::gap]
    windows = x.permute(1, 4, 5, 0, 2, 3)
    *_, batch, height, width = windows.shape
    matrix = weight.reshape(groups, len(weight) // groups, -1)
    band = max(1, VALUES_AT_ONCE * height // math.prod(windows.shape))
    bands = [
        (matrix @ rows.reshape(groups, matrix.shape[2], -1)).view(len(weight), batch, -1, width)
        for rows in windows.split(band, dim=4)
    ]
    result = (bands[0] if len(bands) == 1 else torch.cat(bands, dim=2)).transpose(0, 1).contiguous()
    return result if bias is None else result.add_(bias[:, None, None])
