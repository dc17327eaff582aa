"""Each kind of adapter's tensors, as a change to a layer."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from devices.layers.deltas import DeltaKind, Full, Hadamard, Kronecker, LowRank, WeightDelta
from pipelines.errors import AdapterError
from pipelines.formats.index import TensorInfo
from pipelines.formats.key_map import TensorSource
from pipelines.lora.entries import LoraEntry
from pipelines.weights.state_dict import arrange

Tensors = dict[str, Tensor]


def _low_rank(up: Tensor, down: Tensor, core: Tensor | None) -> LowRank:
    """A Tucker core is multiplied into the narrow side."""
    if core is not None:
        down = torch.einsum("ij...,jk->ik...", core.float(), down.flatten(1).float())
    return LowRank(up.flatten(1), down.flatten(1))


def _lycoris(t: Tensors, prefix: str, core: str) -> LowRank:
    """With a core, LyCORIS stores the wide side turned."""
    up, down = t.pop(f"{prefix}_a"), t.pop(f"{prefix}_b")
    return _low_rank(up.T if core in t else up, down, t.pop(core, None))


def _form(t: Tensors) -> tuple[DeltaKind | None, int | None]:
    """Takes its tensors out. The rank, where there is one, divides alpha."""
    if "up" in t or "down" in t:
        pair = _low_rank(t.pop("up"), t.pop("down"), t.pop("mid", None))
        return pair, len(pair.down)
    if any(role.startswith("hada") for role in t):
        first, second = (_lycoris(t, f"hada_w{i}", f"hada_t{i}") for i in (1, 2))
        return Hadamard(first, second), len(first.down)
    if any(role.startswith("lokr") for role in t):
        left, right = (
            Full(t.pop(name).flatten(1)) if name in t else _lycoris(t, name, f"lokr_t{name[-1]}")
            for name in ("lokr_w1", "lokr_w2")
        )
        ranks = [len(side.down) for side in (right, left) if isinstance(side, LowRank)]
        return Kronecker(left, right), ranks[0] if ranks else None
    if "diff" in t:
        values = t.pop("diff")
        return Full(values.reshape(len(values), -1)), None
    return None, None


def _shape(form: DeltaKind) -> tuple[int, int]:
    match form:
        case Full(values):
            return values.shape[0], values.shape[1]
        case LowRank(up, down) if up.shape[1] == down.shape[0]:
            return up.shape[0], down.shape[1]
        case Hadamard(first, second) if _shape(first) == _shape(second):
            return _shape(first)
        case Kronecker(left, right):
            (a, b), (c, d) = _shape(left), _shape(right)
            return a * c, b * d
    raise ValueError("their shapes do not fit each other")


def _rows(form: DeltaKind, origin: TensorSource) -> DeltaKind:
    def cut(tensor: Tensor) -> Tensor:
        rows = arrange(tensor, origin)
        assert isinstance(rows, Tensor)
        return rows

    match form:
        case Full(values):
            return Full(cut(values))
        case LowRank(up, down):
            return LowRank(cut(up), down)
        case Hadamard(first, second):
            return Hadamard(replace(first, up=cut(first.up)), replace(second, up=cut(second.up)))
    return replace(form, rows=cut(torch.arange(_shape(form)[0])))


def read_delta(entry: LoraEntry, read: Callable[[TensorInfo], Tensor]) -> WeightDelta:
    t = {role: read(stored) for role, stored in entry.tensors.items()}
    if not all(tensor.isfinite().all() for role, tensor in t.items() if role != "alpha"):
        raise AdapterError(f"its tensors for {entry.layer!r} hold NaN or infinite values")
    try:
        form, rank = _form(t)
        alpha, scale = float(t.pop("alpha", entry.alpha or 0)), float(t.pop("scalar", 1))
        if (divisor := entry.rank or rank) and alpha and math.isfinite(alpha):
            scale *= alpha / (math.sqrt(divisor) if entry.root_rank else divisor)
        bias = t.pop("up_bias") * scale if "up_bias" in t else t.pop("diff_b", None)
        if "row_magnitude" in t:  # PEFT's, whose shape for a convolution looks like the other axis
            t["magnitude"] = t.pop("row_magnitude").flatten()
        magnitude = t.pop("magnitude", None)
        if form is not None:
            _shape(form)
        if t or (form is None and (bias is None or magnitude is not None)):
            raise ValueError(f"{', '.join(entry.tensors)} do not make one adapter")
    except KeyError as error:
        raise AdapterError(f"its tensors for {entry.layer!r} lack {error}") from error
    except (ValueError, RuntimeError, IndexError, TypeError) as error:
        raise AdapterError(f"its tensors for {entry.layer!r} are wrong: {error}") from error
    if magnitude is not None:
        by_input = magnitude.ndim > 1 and len(magnitude) == 1
        magnitude = magnitude.reshape((1, -1) if by_input else (-1, 1))
    return WeightDelta(form, scale, None if bias is None else bias.flatten(), magnitude)


def for_layer(
    change: WeightDelta, layer: str, origin: TensorSource, shape: tuple[int, ...]
) -> WeightDelta:
    """The part of a change that falls on one of our layers, which the file may have fused."""
    start, stop, runs = origin.rows
    needed = shape[0] * runs // (stop - start), math.prod(shape[1:])
    found = _shape(change.form) if change.form else needed
    bias, magnitude = change.bias, change.magnitude
    if found != needed or (bias is not None and len(bias) != needed[0]):
        raise AdapterError(
            f"it is for another family or variant: it has {layer!r} as {list(found)}, "
            f"and the model as {list(needed)}"
        )
    if magnitude is not None and len(magnitude) == 1 < needed[0]:
        if runs > 1 or magnitude.shape[1:] != shape[1:2]:
            raise AdapterError(f"its DoRA magnitudes for {layer!r} do not fit the layer's inputs")
    elif magnitude is not None:
        if len(magnitude) != needed[0]:
            raise AdapterError(f"its DoRA magnitudes for {layer!r} do not fit the layer's outputs")
        magnitude = _rows(Full(magnitude), origin).matrix()
    if bias is not None:
        bias = _rows(Full(bias), origin).matrix()
    return WeightDelta(change.form and _rows(change.form, origin), change.scale, bias, magnitude)
