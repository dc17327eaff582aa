"""Matrix products and convolutions, all by one tiled kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from devices.backends.opencl.session import KINDS, Axis
from devices.backends.opencl.tensor import ClTensor, operator, session_of, upload
from devices.quant.tensor import QuantizedTensor, WeightData

_NO_MACROS: dict[str, object] = {}
_BLOCK = 32  # values, in both quantized types that the kernel reads


class _Operand(NamedTuple):
    """A batch of matrices, as the kernel reads it from a buffer."""

    buffer: Any
    offset: int
    kind: int
    axes: tuple[Axis, Axis, Axis]  # the product's batch comes last


def _operand(x: Any, *groups: Sequence[int], meta: Tensor | None = None) -> _Operand:
    """Describe `x`, or its view `meta`. Each group lists the dimensions that make one axis."""
    meta = x.meta if meta is None else meta
    layout = list(zip(meta.shape, meta.stride(), strict=True))
    first, second, batch = (tuple(layout[dim] for dim in group) for group in groups)
    return _Operand(x.buffer, int(meta.storage_offset()), KINDS[x.dtype], (first, second, batch))


def _launch(
    target: ClTensor,
    out: _Operand,
    left: _Operand,
    right: _Operand,
    addend: _Operand | None,
    alpha: float = 1,
) -> ClTensor:
    """Compute `alpha * left @ right.T + addend` into `target`, which `out` describes."""
    session = target.session
    arguments = []
    for each in (out, left, right, addend or out._replace(kind=KINDS["CONSTANT"])):
        table = session.table(*each.axes)
        arguments += [each.buffer, table, np.int64(each.offset), np.int32(each.kind)]
    m, n, batch, k = (math.prod(size for size, _ in axis) for axis in (*out.axes, left.axes[1]))
    if not k:
        target.zero_()
    if not k or not target.numel():
        return target
    n_axis = right.axes[0]
    contiguous_along_n = bool(n_axis) and n_axis[-1][1] == 1
    is_quantized = right.kind > KINDS["CONSTANT"]
    along_k = is_quantized or not contiguous_along_n  # the direction in which `right` is read
    tiles = session.tiles
    groups = batch * math.ceil(m / tiles.BM) * math.ceil(n / tiles.BN)
    sizes = map(np.int32, (m, n, k, along_k))
    session.launch(
        "product", _NO_MACROS, groups, tiles.GROUP, *arguments, *sizes, np.float32(alpha)
    )
    return target


def _multiply(a: Any, b: Any, addend: Any = None, out: Any = None, alpha: float = 1) -> ClTensor:
    """Return `alpha * a @ b + addend`, with batch dimensions broadcast."""
    session = session_of(a, b, addend)
    a = upload(a, session)
    b = upload(b, session)
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"cannot multiply the shapes {a.shape} and {b.shape}")
    batch_shape = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if out is None:
        out = a.sibling([*batch_shape, a.shape[-2], b.shape[-1]])
    if session.blas and session.blas.multiply(a, b, addend, out, alpha):
        return out  # type: ignore[no-any-return]
    batch_dims = list(range(len(batch_shape)))
    if b.ndim == 2:  # the whole batch shares it, so `a` counts as one tall matrix
        row_dims = [*batch_dims, -2]
        batch_dims = []
        right = b.meta
    else:
        row_dims = [-2]
        right = b.meta.expand(*batch_shape, -1, -1)
    added = None
    if addend is not None:
        addend = upload(addend, session)
        added = _operand(addend, row_dims, [-1], batch_dims, meta=addend.meta.expand(out.shape))
    return _launch(
        out,
        _operand(out, row_dims, [-1], batch_dims),
        _operand(a, row_dims, [-1], batch_dims, meta=a.meta.expand(*batch_shape, -1, -1)),
        _operand(b, [-1], [-2], batch_dims, meta=right),
        added,
        alpha,
    )


@operator("matmul", "mm", "bmm")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return matmul(a, b[:, None]).squeeze(-1)  # type: ignore[no-any-return]
    return _multiply(a[None], b).squeeze(-2) if a.ndim == 1 else _multiply(a, b)


@operator("addmm", "baddbmm")
def add_product(addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == 0:
        return _multiply(a, b, alpha=alpha)
    return _multiply(a, b, addend if beta == 1 else addend * beta, alpha=alpha)


@operator("addmm_")
def accumulate(out: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if beta != 1 or not isinstance(out, ClTensor):
        return NotImplemented
    return _multiply(a, b, out, out, alpha)


@operator("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _multiply(x, weight.T, bias) if x.ndim > 1 else _multiply(x[None], weight.T, bias)[0]


def stored_linear(x: Tensor, weight: WeightData, bias: Any) -> Tensor | None:
    """Apply a linear layer whose weight is floats, Q4_0 or Q8_0. Return None for any other."""
    if not isinstance(weight, QuantizedTensor):
        return linear(x, weight, bias) if weight.dtype in KINDS else None
    blocks: Any = weight.blocks
    blocks_before, misaligned = divmod(blocks.storage_offset(), blocks.shape[1])
    outputs, inputs = weight.shape
    if weight.kind not in KINDS or inputs % _BLOCK or misaligned or not blocks.is_contiguous():
        return None
    x = upload(x, blocks.session)
    out = x.sibling([*x.shape[:-1], outputs])
    row_dims = range(x.ndim - 1)
    weight_axes = ((outputs, inputs),), ((inputs, 1),), ()
    added = None
    if bias is not None:
        added = _operand(bias, row_dims, [-1], [], meta=bias.meta.expand(out.shape))
    return _launch(
        out,
        _operand(out, row_dims, [-1], []),
        _operand(x, row_dims, [-1], []),
        _Operand(blocks.buffer, blocks_before * _BLOCK, KINDS[weight.kind], weight_axes),
        added,
    )


@operator("convolution")
def convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    """Convolve in any number of dimensions. The windows are a view of the input, not a copy."""
    if transposed:
        return NotImplemented
    session = session_of(x, weight)
    x = upload(x, session)
    weight = upload(weight, session)
    rank = weight.ndim - 2
    if x.shape[1] != weight.shape[1] * groups:
        raise RuntimeError(f"a weight of shape {weight.shape} cannot take {x.shape[1]} channels")
    stride, padding, dilation = (list(v) * (rank // len(v)) for v in (stride, padding, dilation))
    if any(padding):
        x = functional.pad(x, [side for margin in padding[::-1] for side in (margin, margin)])
    windows = x.meta.unflatten(1, (groups, -1))
    for axis, (side, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True)):
        windows = windows.unfold(3 + axis, (side - 1) * gap + 1, step)[..., ::gap]
    out = x.sibling([len(x), len(weight), *windows.shape[3 : 3 + rank]])
    # The dimensions of `windows` are batch, group, channel, the output's, and the kernel's.
    pixels = [0, *range(3, 3 + rank)]
    taps = [2, *range(3 + rank, 3 + 2 * rank)]
    grouped = out.meta.unflatten(1, (groups, -1))
    added = None
    if bias is not None:
        bias = upload(bias, session)
        spread = bias.meta.view(groups, -1, *[1] * rank).expand(grouped.shape)
        added = _operand(bias, [2], pixels, [1], meta=spread)
    kernels = weight.meta.unflatten(0, (groups, -1))
    return _launch(
        out,
        _operand(out, [2], pixels, [1], meta=grouped),
        _operand(weight, [1], range(2, 3 + rank), [0], meta=kernels),
        _operand(x, pixels, taps, [1], meta=windows),
        added,
    )
