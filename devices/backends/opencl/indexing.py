"""The operators that make, copy, join and index tensors."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from devices.backends.opencl.elementwise import fill
from devices.backends.opencl.tensor import (
    OPERATORS,
    ClTensor,
    download,
    operator,
    session_of,
    upload,
)


@operator("copy_", "fill_")
def copy_(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(target, ClTensor):
        return NotImplemented
    if target.is_complex() and isinstance(source, Tensor) and source.is_complex():
        torch.view_as_real(target).copy_(torch.view_as_real(source))
        return target
    return fill(target, "copy", source)


def _empty(like: ClTensor, shape: Sequence[int] | None = None, **options: Any) -> ClTensor:
    dtype = options.get("dtype") or like.dtype
    dtype = torch.float32 if dtype == torch.float64 else dtype
    if shape is not None:
        return like.sibling(shape, dtype)
    layout = options.get("memory_format") or torch.preserve_format
    return ClTensor(like.session, torch.empty_like(like.meta, dtype=dtype, memory_format=layout))


def _full(*arguments: Any, **options: Any) -> Any:
    """Return a new tensor filled with the last argument. The others are `_empty`'s."""
    return copy_(_empty(*arguments[:-1], **options), arguments[-1])


OPERATORS["new_empty"] = OPERATORS["empty_like"] = _empty
OPERATORS["new_full"] = OPERATORS["full_like"] = _full
OPERATORS["new_zeros"] = OPERATORS["zeros_like"] = lambda *args, **options: _full(
    *args, 0, **options
)
OPERATORS["new_ones"] = OPERATORS["ones_like"] = lambda *args, **options: _full(*args, 1, **options)
OPERATORS["clone"] = OPERATORS["_to_copy"] = lambda x, **options: _full(x, x, **options)
OPERATORS["zero_"] = lambda x: fill(x, "copy", 0)
OPERATORS["_local_scalar_dense"] = lambda x: download(x).item()
OPERATORS["nonzero"] = lambda x: download(x).nonzero()  # the host needs its shape


@operator("cat")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> ClTensor:
    parts = [each for each in tensors if each.shape != (0,)] or tensors
    shape = list(parts[0].shape)
    shape[dim] = sum(each.shape[dim] for each in parts)
    dtype = reduce(torch.promote_types, (each.dtype for each in tensors))
    dtype = torch.float32 if dtype == torch.float64 else dtype
    joined = ClTensor(session_of(*tensors), torch.empty(shape, dtype=dtype, device="meta"))
    slots = joined.meta.split([part.shape[dim] for part in parts], dim)
    for slot, part in zip(slots, parts, strict=True):
        copy_(joined.viewed(slot), part)
    return joined


@operator("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> ClTensor:
    joined: ClTensor = cat([each.unsqueeze(dim) for each in tensors], dim)
    return joined


@operator("constant_pad_nd")
def pad(x: ClTensor, margins: Sequence[int], value: float = 0) -> ClTensor:
    """Pad with a constant. The margins are pairs from the last dimension, and may be negative."""
    sides = [(-1 - i, margins[2 * i], margins[2 * i + 1]) for i in range(len(margins) // 2)]
    shape = list(x.shape)
    cropped = x.meta
    for dim, before, after in sides:
        shape[dim] += before + after
        cropped = cropped.narrow(
            dim, max(0, -before), x.shape[dim] + min(0, before) + min(0, after)
        )
    padded = fill(x.sibling(shape), "copy", value)
    inside = padded.meta
    for dim, before, _ in sides:
        inside = inside.narrow(dim, max(0, before), cropped.shape[dim])
    copy_(padded.viewed(inside), x.viewed(cropped))
    return padded


@operator("repeat")
def repeat(x: ClTensor, counts: Sequence[int]) -> Tensor:
    shape = [1] * (len(counts) - x.ndim) + list(x.shape)
    spread = x.reshape([side for size in shape for side in (1, size)])
    pairs = list(zip(counts, shape, strict=True))
    copies = spread.expand([side for pair in pairs for side in pair])
    return copies.clone(memory_format=torch.contiguous_format).view([n * size for n, size in pairs])


@operator("pixel_shuffle")
def pixel_shuffle(x: ClTensor, factor: int) -> Tensor:
    *rows, _, height, width = x.shape
    cells = x.reshape(*rows, -1, factor, factor, height, width).movedim((-4, -3), (-3, -1))
    return cells.reshape(*rows, -1, height * factor, width * factor)


@operator("pixel_unshuffle")
def pixel_unshuffle(x: ClTensor, factor: int) -> Tensor:
    *rows, _, height, width = x.shape
    cells = x.reshape(*rows, -1, height // factor, factor, width // factor, factor)
    cells = cells.movedim((-3, -1), (-4, -3))
    return cells.reshape(*rows, -1, height // factor, width // factor)


@operator("index", "_unsafe_index")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Index by tensors. An index past the end reads the last value, as a device cannot raise."""
    by_axis: list[Tensor | None] = []
    for each in indices:
        if each is not None and each.dtype == torch.bool:
            by_axis += download(each).nonzero(as_tuple=True)
        else:
            by_axis.append(each)
    source = upload(x, session_of(x, *indices))
    indexed = {axis: each for axis, each in enumerate(by_axis) if each is not None}
    offsets: Any = 0
    for axis, chosen in indexed.items():
        wrapped = torch.where(chosen < 0, chosen + source.shape[axis], chosen).long()
        offsets = wrapped.clamp(0, source.shape[axis] - 1) * source.stride(axis) + offsets
    # As in NumPy, the indices' axes replace adjacent axes in place, and otherwise come first.
    are_adjacent = max(indexed) - min(indexed) < len(indexed)
    position = min(indexed) if are_adjacent else 0
    others = [axis for axis in range(source.ndim) if axis not in indexed]
    shape = [source.shape[axis] for axis in others]
    strides = [source.stride(axis) for axis in others]
    shape[position:position] = offsets.shape
    strides[position:position] = [0] * offsets.ndim
    spread = source.viewed(source.meta.as_strided(shape, strides))
    offsets = offsets.reshape([*offsets.shape, *[1] * (len(others) - position)])
    return fill(source.sibling(shape), "gather", spread, offsets)


OPERATORS["embedding"] = lambda table, rows, *_: index(table, [rows])
OPERATORS["index_select"] = lambda x, dim, rows: index(x, [None] * (dim % x.ndim) + [rows.view(-1)])


@operator("select_scatter")
def select_scatter(x: Tensor, part: Tensor, dim: int, at: int) -> Tensor:
    changed = upload(x, session_of(x, part)).clone()
    changed.select(dim, at).copy_(part)
    return changed
