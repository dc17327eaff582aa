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
_BLOCK = 32  # values, in both quantised types that the kernel reads


class _Operand(NamedTuple):
    buffer: Any
    offset: int
    kind: int
    axes: tuple[Axis, Axis, Axis]  # the product's batch comes last


def _operand(x: Any, *groups: Sequence[int], meta: Tensor | None = None) -> _Operand:
    """Each group lists the dimensions, of the view `meta`, that make one of the product's axes."""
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
    session, arguments = target.session, []
    for each in (out, left, right, addend or out._replace(kind=KINDS["CONSTANT"])):
        table = session.table(*each.axes)
        arguments += [each.buffer, table, np.int64(each.offset), np.int32(each.kind)]
    m, n, batch, k = (math.prod(size for size, _ in axis) for axis in (*out.axes, left.axes[1]))
    if not target.numel() or not k:
        return target if k else target.zero_()  # type: ignore[return-value]
    along_k = not right.axes[0] or right.axes[0][-1][1] != 1 or right.kind > KINDS["CONSTANT"]
    tiles = session.tiles
    groups = batch * math.ceil(m / tiles.BM) * math.ceil(n / tiles.BN)
    sizes = map(np.int32, (m, n, k, along_k))
    session.launch(
        "product", _NO_MACROS, groups, tiles.GROUP, *arguments, *sizes, np.float32(alpha)
    )
    return target


def _matrices(a: Any, b: Any, addend: Any = None, out: Any = None, alpha: float = 1) -> ClTensor:
    session = session_of(a, b, addend)
    a, b = upload(a, session), upload(b, session)
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"cannot multiply the shapes {a.shape} and {b.shape}")
    rows = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = a.sibling([*rows, a.shape[-2], b.shape[-1]]) if out is None else out
    if session.blas and session.blas.multiply(a, b, addend, out, alpha):
        return out  # type: ignore[no-any-return]
    lead = range(len(rows))
    # Rows that share their right operand are one tall matrix.
    tall, batch = ([*lead, -2], range(0)) if b.ndim == 2 else ([-2], lead)
    right = b.meta if b.ndim == 2 else b.meta.expand(*rows, -1, -1)
    if addend is not None:
        addend = upload(addend, session)
        added = _operand(addend, tall, [-1], batch, meta=addend.meta.expand(out.shape))
    return _launch(
        out,
        _operand(out, tall, [-1], batch),
        _operand(a, tall, [-1], batch, meta=a.meta.expand(*rows, -1, -1)),
        _operand(b, [-1], [-2], batch, meta=right),
        None if addend is None else added,
        alpha,
    )


@operator("matmul", "mm", "bmm")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return matmul(a, b[:, None]).squeeze(-1)  # type: ignore[no-any-return]
    return _matrices(a[None], b).squeeze(-2) if a.ndim == 1 else _matrices(a, b)


@operator("addmm", "baddbmm")
def add_product(addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    scaled = None if beta == 0 else addend if beta == 1 else addend * beta
    return _matrices(a, b, scaled, alpha=alpha)


@operator("addmm_")
def accumulate(out: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if beta != 1 or not isinstance(out, ClTensor):
        return NotImplemented
    return _matrices(a, b, out, out, alpha)


@operator("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _matrices(x, weight.T, bias) if x.ndim > 1 else _matrices(x[None], weight.T, bias)[0]


def stored_linear(x: Tensor, weight: WeightData, bias: Any) -> Tensor | None:
    """The kernel widens floats, Q4_0 and Q8_0 as it reads them. For other types this gives None."""
    if not isinstance(weight, QuantizedTensor):
        return linear(x, weight, bias) if weight.dtype in KINDS else None
    blocks: Any = weight.blocks
    skipped, partly = divmod(blocks.storage_offset(), blocks.shape[1])
    outputs, inputs = weight.shape
    if weight.kind not in KINDS or inputs % _BLOCK or partly or not blocks.is_contiguous():
        return None
    x = upload(x, blocks.session)
    out, tall = x.sibling([*x.shape[:-1], outputs]), range(x.ndim - 1)
    axes = ((outputs, inputs),), ((inputs, 1),), ()
    return _launch(
        out,
        _operand(out, tall, [-1], []),
        _operand(x, tall, [-1], []),
        _Operand(blocks.buffer, skipped * _BLOCK, KINDS[weight.kind], axes),
        None if bias is None else _operand(bias, tall, [-1], [], meta=bias.meta.expand(out.shape)),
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
    """In any number of dimensions. The windows are a view of the padded input, never a copy."""
    if transposed:
        return NotImplemented
    session, rank = session_of(x, weight), weight.ndim - 2
    x, weight = upload(x, session), upload(weight, session)
    if x.shape[1] != weight.shape[1] * groups:
        raise RuntimeError(f"a weight of shape {weight.shape} cannot take {x.shape[1]} channels")
    stride, padding, dilation = (list(v) * (rank // len(v)) for v in (stride, padding, dilation))
    if any(padding):
        x = functional.pad(x, [side for margin in padding[::-1] for side in (margin, margin)])
    windows = x.meta.unflatten(1, (groups, -1))
    for axis, (side, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True)):
        windows = windows.unfold(3 + axis, (side - 1) * gap + 1, step)[..., ::gap]
    out = x.sibling([len(x), len(weight), *windows.shape[3 : 3 + rank]])
    pixels, taps = [0, *range(3, 3 + rank)], [2, *range(3 + rank, 3 + 2 * rank)]
    grouped, added = out.meta.unflatten(1, (groups, -1)), None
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
