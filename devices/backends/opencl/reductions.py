"""Sums, maxima, norms and softmax. They are computed in fp32, so integers are exact up to 2**24."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from devices.backends.opencl.elementwise import fill
from devices.backends.opencl.session import KINDS
from devices.backends.opencl.tensor import OPERATORS, ClTensor, operator

_OPERATIONS = {name: code for code, name in enumerate(("SUM", "LARGEST", "NORMALIZE", "SOFTMAX"))}

Dims = Sequence[int] | int | None


def _by_rows(operation: str, x: Any, length: int, out: ClTensor, parameter: float = 1) -> ClTensor:
    """Run an operation on each run of `length` values. `parameter` is a sum's factor, or eps."""
    session = out.session
    x = x.contiguous()
    reduces = operation in ("SUM", "LARGEST")
    rows = out.numel() if reduces else out.numel() // max(1, length)
    arguments = (
        out.buffer,
        np.int32(KINDS[out.dtype]),
        x.buffer,
        np.int32(KINDS[x.dtype]),
        np.int64(x.storage_offset()),
        np.int32(length),
        np.int32(_OPERATIONS[operation]),
        np.float32(parameter),
    )
    session.launch("rows", _OPERATIONS, rows, session.tiles.GROUP, *arguments)
    return out


def _reduce(
    operation: str, x: ClTensor, dim: Dims, keepdim: bool, dtype: torch.dtype, mean: bool = False
) -> ClTensor:
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    reduced = sorted(axis % x.ndim for axis in listed if x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    shape = [1 if i in reduced else size for i, size in enumerate(x.shape) if keepdim or i in kept]
    length = math.prod(x.shape[axis] for axis in reduced)
    out = x.sibling(shape, dtype)
    return _by_rows(operation, x.permute(kept + reduced), length, out, 1 / length if mean else 1)


@operator("sum")
def total(x: ClTensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    default_dtype = x.dtype if x.is_floating_point() else torch.long
    return _reduce("SUM", x, dim, keepdim, dtype or default_dtype)


@operator("mean")
def mean(x: ClTensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduce("SUM", x, dim, keepdim, dtype or x.dtype, mean=True)


@operator("amax")
def largest(x: ClTensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduce("LARGEST", x, dim, keepdim, x.dtype)


OPERATORS["any"] = lambda x, *args, **kwargs: largest(x != 0, *args, **kwargs)
OPERATORS["all"] = lambda x, *args, **kwargs: ~largest(x == 0, *args, **kwargs)


@operator("argmax")
def argmax(x: ClTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the index of the first maximum. CLIP's pooling relies on its being the first."""
    if dim is None:
        return argmax(x.flatten(), 0).view([1] * x.ndim if keepdim else [])
    countdown = torch.arange(x.shape[dim], 0, -1).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return x.shape[dim] - largest((x == largest(x, dim, True)) * countdown, dim, keepdim)


@operator("max")
def maximum(x: ClTensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return NotImplemented
    return largest(x) if dim is None else (largest(x, dim, keepdim), argmax(x, dim, keepdim))


@operator("linalg_vector_norm")
def norm(x: Any, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if ord != 2:
        return NotImplemented
    return total(x.float().square(), dim, keepdim).sqrt().to(dtype or x.dtype)


@operator("_softmax")
def softmax(x: ClTensor, dim: int, half_to_float: bool) -> Tensor:
    rows = x.transpose(dim, -1)
    out = _by_rows("SOFTMAX", rows, rows.shape[-1], x.sibling(rows.shape, torch.float32))
    return out.transpose(dim, -1).to(torch.float32 if half_to_float else x.dtype)


def _normalize(x: ClTensor, length: int, eps: float, weight: Any, bias: Any) -> ClTensor:
    unit = _by_rows("NORMALIZE", x, length, x.sibling(x.shape, torch.float32), eps)
    out = unit if x.dtype == unit.dtype else x.sibling(x.shape)
    return fill(out, "mul_add", 0 if bias is None else bias, unit, 1 if weight is None else weight)


@operator("layer_norm")
def layer_norm(
    x: ClTensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Tensor:
    return _normalize(x, math.prod(shape), eps, weight, bias)


@operator("group_norm")
def group_norm(
    x: ClTensor,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Tensor:
    by_channel = (None if v is None else v.view(-1, *[1] * (x.ndim - 2)) for v in (weight, bias))
    return _normalize(x, math.prod(x.shape[1:]) // groups, eps, *by_channel)


@operator("rms_norm")
def rms_norm(x: ClTensor, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Tensor:
    if eps is None:
        eps = torch.finfo(torch.float32).eps
    wide = x.float()
    unit = wide * (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return fill(x.sibling(x.shape), "mul", unit, 1 if weight is None else weight)
