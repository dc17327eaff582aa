"""What an adapter adds to one layer. A matrix is a weight with its later axes flattened."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Tensors:
    def moved(self, move: Move) -> Self:
        changed: dict[str, Tensor | _Tensors] = {}
        for name, value in ((f.name, getattr(self, f.name)) for f in fields(self)):
            if isinstance(value, Tensor | _Tensors):
                changed[name] = move(value) if isinstance(value, Tensor) else value.moved(move)
        return replace(self, **changed)

    @property
    def nbytes(self) -> int:
        return sum(getattr(getattr(self, each.name), "nbytes", 0) for each in fields(self))


@dataclass(frozen=True)
class Full(_Tensors):
    values: Tensor

    def matrix(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True)
class LowRank(_Tensors):
    up: Tensor
    down: Tensor

    def matrix(self) -> Tensor:
        return self.up.float() @ self.down.float()


@dataclass(frozen=True)
class Hadamard(_Tensors):
    first: LowRank
    second: LowRank

    def matrix(self) -> Tensor:
        return self.first.matrix() * self.second.matrix()


@dataclass(frozen=True)
class Kronecker(_Tensors):
    left: Full | LowRank
    right: Full | LowRank
    rows: Tensor | None = None  # those that this layer takes, of a product made for a fused one

    def matrix(self) -> Tensor:
        product = torch.kron(self.left.matrix(), self.right.matrix())
        return product if self.rows is None else product[self.rows]


DeltaKind = Full | LowRank | Hadamard | Kronecker


@dataclass(frozen=True)
class WeightDelta(_Tensors):
    form: DeltaKind | None
    scale: float = 1.0
    bias: Tensor | None = None
    magnitude: Tensor | None = None  # DoRA: the new lengths of the rows [n, 1] or inputs [1, n]

    def delta(self, weight: Callable[[], Tensor]) -> Tensor:
        """In fp32. The weight is asked for only if it is needed, as it may need decoding."""
        assert self.form is not None
        delta = self.form.matrix() * self.scale
        if self.magnitude is None:
            return delta
        base = weight().float().reshape(delta.shape)
        turned = (base + delta).view(len(base), self.magnitude.shape[1], -1)
        lengths = turned.norm(dim=(1, 2) if self.magnitude.shape[1] == 1 else (0, 2), keepdim=True)
        stretched = torch.mul(turned, self.magnitude[..., None] / lengths.clamp(min=1e-12))
        return stretched.flatten(1) - base
