"""A weight in a quantised format, with as much of a tensor's interface as loading needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from devices.quant.decoders import DECODERS


@dataclass(frozen=True)
class QuantizedTensor:
    """Blocks run through the values in row-major order, and need not end where rows do."""

    kind: str
    blocks: Tensor  # bytes, as [blocks, bytes per block]
    shape: tuple[int, ...]
    scale: Tensor | None = None  # one per row, in fp32

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes

    @property
    def row_step(self) -> int:
        """It can be cut at multiples of this many rows."""
        return self.shape[0] // math.gcd(self.shape[0], len(self.blocks))

    def __getitem__(self, rows: slice) -> "QuantizedTensor":
        start, stop, _ = rows.indices(self.shape[0])
        assert start % self.row_step == stop % self.row_step == 0
        first, last = (row * len(self.blocks) // self.shape[0] for row in (start, stop))
        scale = None if self.scale is None else self.scale[rows]
        return QuantizedTensor(
            self.kind, self.blocks[first:last], (stop - start, *self.shape[1:]), scale
        )

    def gather(self, rows: Tensor) -> "QuantizedTensor":
        assert self.row_step == 1
        blocks = self.blocks.unflatten(0, (self.shape[0], -1))[rows].flatten(0, 1)
        scale = None if self.scale is None else self.scale[rows]
        return QuantizedTensor(self.kind, blocks, (len(rows), *self.shape[1:]), scale)

    def rolled(self, rows: int) -> "QuantizedTensor":
        assert rows % self.row_step == 0
        blocks = self.blocks.roll(rows * len(self.blocks) // self.shape[0], 0)
        return replace(
            self, blocks=blocks, scale=None if self.scale is None else self.scale.roll(rows)
        )

    def reshape(self, shape: Sequence[int]) -> "QuantizedTensor":
        return replace(self, shape=tuple(shape))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        scale = None if self.scale is None else move(self.scale)
        return replace(self, blocks=move(self.blocks), scale=scale)

    def to(self, dtype: torch.dtype) -> Tensor:
        values = DECODERS[self.kind](self.blocks).view(self.shape[0], -1)
        if self.scale is not None:
            values.mul_(self.scale[:, None])
        return values.view(self.shape).to(dtype)


WeightData = Tensor | QuantizedTensor


def to_dense(values: WeightData) -> Tensor:
    return values.to(torch.float32) if isinstance(values, QuantizedTensor) else values


def bytes_of(values: WeightData) -> Tensor:
    return values.blocks if isinstance(values, QuantizedTensor) else values
