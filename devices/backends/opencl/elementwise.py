"""Launches the pointwise kernel."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from devices.backends.opencl.session import KINDS
from devices.backends.opencl.tensor import ClTensor, session_of, upload

_RANK, _ITEMS = 8, 64
_EITHER = {
    "gather": "a",
    "copy": "a",
    "add": "a + alpha * b",
    "mul": "a * b",
    "mul_add": "a + alpha * b * c",
    "clamp": "select(select(a, b, a < b), c, select(a, b, a < b) > c)",
    "where": "select(c, b, a != 0)",
    "eq": "TRUTH(a == b)",
    "ne": "TRUTH(a != b)",
    "lt": "TRUTH(a < b)",
    "le": "TRUTH(a <= b)",
    "abs": "select(a, -a, a < 0)",
}
_WHOLE = _EITHER | {
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "shift_left": "a << b",
    "shift_right": "a >> b",
}
_REAL = _EITHER | {
    **{name: f"{name}(a)" for name in ("exp", "log", "sin", "cos", "tanh", "erf", "sqrt", "rsqrt")},
    "div": "a / b",
    "pow": "pow(a, b)",
    "sigmoid": "1 / (1 + exp(-a))",
    "silu": "a / (1 + exp(-a))",
    "gelu": "0.5f * a * (1 + erf(a * M_SQRT1_2_F))",
    "gelu_tanh": "a / (1 + exp(-1.5957691216f * (a + 0.044715f * a * a * a)))",
    "leaky": "select(a * b, a, a > 0)",
}
_CODES = {name: code for code, name in enumerate(_WHOLE | _REAL)}


def _macros(formulas: dict[str, str]) -> dict[str, object]:
    cases = (f"case {_CODES[name]}: result = {text}; break;" for name, text in formulas.items())
    return {"RANK": _RANK, "GATHER": _CODES["gather"], "FORMULAS": " ".join(cases)}


_REAL_MACROS, _WHOLE_MACROS = _macros(_REAL), _macros(_WHOLE) | {"INTEGER": 1}
_OPERAND, _PLAN = struct.Struct(f"qqfi{_RANK}i"), struct.Struct(f"{_RANK}iiiif")
_LARGEST_FLOAT = torch.finfo(torch.float32).max

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


@lru_cache(4096)
def _axes(*layouts: Layout) -> tuple[list[int], list[list[int]]]:
    """The fewest sizes that cover the first layout, fastest first, and each layout's strides."""
    shape, axes = layouts[0][0], list[tuple[int, list[int]]]()
    for back in sorted(range(-len(shape), 0), key=lambda back: layouts[0][1][back]):
        steps = [own[back] if -back <= len(n) and n[back] > 1 else 0 for n, own in layouts]
        if axes and steps == [step * axes[-1][0] for step in axes[-1][1]]:
            axes[-1] = axes[-1][0] * shape[back], axes[-1][1]
        elif shape[back] > 1:
            axes.append((shape[back], steps))
    if axes and axes[0][0] < 8:  # too short to fill a vector
        axes.sort(key=lambda axis: -axis[0])
    if len(axes) > _RANK:
        raise NotImplementedError(f"tensors with more than {_RANK} axes on OpenCL")
    axes = axes or [(1, [0] * len(layouts))]
    padding = [0] * (_RANK - len(axes))
    strides = [[steps[i] for _, steps in axes] + padding for i in range(len(layouts))]
    return [size for size, _ in axes], strides


def _packed(operand: Any, strides: list[int]) -> bytes:
    if isinstance(operand, Tensor):
        return _OPERAND.pack(operand.storage_offset(), 0, 0, KINDS[operand.dtype], *strides)
    whole = 0 if isinstance(operand, float) else operand
    real = math.copysign(math.inf, operand) if abs(operand) > _LARGEST_FLOAT else operand
    return _OPERAND.pack(0, whole, real, KINDS["CONSTANT"], *strides)


def is_real(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)


def fill(out: ClTensor, formula: str, *inputs: Any, alpha: float = 1) -> ClTensor:
    """Inputs are numbers, or tensors from here or the host that broadcast to the output."""
    session, operands = out.session, list[Any]([out])
    for each in inputs:
        if isinstance(each, Tensor):
            lone = not isinstance(each, ClTensor) and each.numel() == 1 and formula != "gather"
            each = each.item() if lone else upload(each, session)
        operands.append(each)
    operands += [0] * (3 - len(inputs))
    if not out.numel():
        return out
    sizes, strides = _axes(
        *((x.shape, x.stride()) if isinstance(x, Tensor) else ((), ()) for x in operands)
    )
    plan = b"".join(map(_packed, operands, strides))
    padded = sizes + [1] * (_RANK - len(sizes))
    plan += _PLAN.pack(*padded, len(sizes), _CODES[formula], len(inputs), alpha)
    real = formula not in _WHOLE or any(map(is_real, operands))
    work = math.ceil(sizes[0] / session.tiles.RUN) * math.prod(sizes[1:])
    buffers = [getattr(each, "buffer", out.buffer) for each in operands]
    macros = _REAL_MACROS if real else _WHOLE_MACROS
    session.launch("elementwise", macros, math.ceil(work / _ITEMS), _ITEMS, *buffers, plan)
    return out


def _broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """torch's own takes longer than a small kernel does."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for back, size in enumerate(reversed(shape), 1):
            if size != 1 and result[-back] not in (1, size):
                raise RuntimeError(f"the shapes {shapes} do not broadcast")
            result[-back] = result[-back] if size == 1 else size
    return tuple(result)


def compute(formula: str, dtype: torch.dtype, *inputs: Any, alpha: float = 1) -> ClTensor:
    """The result is laid out as its first input of that shape is, as torch would."""
    shape = _broadcast([each.shape for each in inputs if isinstance(each, Tensor)])
    dtype = torch.float32 if dtype == torch.float64 else dtype
    like = next((x for x in inputs if isinstance(x, ClTensor) and x.shape == shape), None)
    if like is None or like.is_contiguous():
        meta = torch.empty(shape, dtype=dtype, device="meta")
    else:
        meta = torch.empty_like(like.meta, dtype=dtype)
    return fill(ClTensor(session_of(*inputs), meta), formula, *inputs, alpha=alpha)
