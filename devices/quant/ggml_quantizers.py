"""Quantizes to ggml's block formats, including those that the `gguf` package can only decode.

Each encoder takes fp32 values as [blocks, values per block], returns the blocks' fields in order,
and mirrors a function in `ggml_decoders`.
"""

from collections.abc import Callable
from functools import partial

import gguf
import torch
from torch import Tensor

from devices.quant.ggml_decoders import IQ4_LEVELS

Nearest = Callable[[Tensor], Tensor]  # rounds values to a format's levels

_IQ4 = torch.tensor(IQ4_LEVELS, dtype=torch.float32)
_IQ4_EDGES = (_IQ4[1:] + _IQ4[:-1]) / 2


def quantize(values: Tensor, kind: str) -> Tensor:
    """Return the blocks of type `kind`, as [blocks, bytes per block]."""
    if kind in ENCODERS:
        return torch.cat(ENCODERS[kind](values), dim=1)
    return torch.from_numpy(gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[kind]))


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, giving zero where the denominator is zero."""
    return numerator * torch.where(denominator == 0, 0, 1 / denominator)


def _pack(fields: Tensor, bits: int, run: int) -> Tensor:
    grouped = (fields.to(torch.uint8) & (2**bits - 1)).reshape(len(fields), -1, 8 // bits, run)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return torch.sum(grouped << shifts, 2, dtype=torch.uint8).flatten(1)


def _fp16_bytes(scale: Tensor) -> Tensor:
    return scale.half().flatten(1).view(torch.uint8)


def _extreme(values: Tensor, axis: int) -> Tensor:
    """Return the value that lies farthest from zero, with its sign."""
    return values.gather(axis, values.abs().argmax(axis, keepdim=True))


def _best_scale(groups: Tensor, nearest: Nearest, targets: list[float]) -> Tensor:
    """Map each group's extreme to each target in turn, refit by least squares, keep the best."""
    extreme = _extreme(groups, 2)
    best_scale = torch.zeros_like(extreme)
    best_fit = torch.zeros_like(extreme)
    for target in targets:
        levels = nearest(_divide(groups, extreme / target))
        correlation = (levels * groups).sum(2, keepdim=True)
        scale = _divide(correlation, levels.square().sum(2, keepdim=True))
        fit = scale * correlation
        better = fit > best_fit
        best_scale = scale.where(better, best_scale)
        best_fit = fit.where(better, best_fit)
    return best_scale


def _quantize_scales(scales: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return one fp16 unit per block, and each group's scale as a whole number of them."""
    unit = (_extreme(scales, 1) / limit).half().float()
    return unit, _divide(scales, unit).round().clamp(min(limit, 0), max(limit, -limit - 1))


def _symmetric(values: Tensor, bits: int, scale_bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the unit's bytes, each group's scale in that unit, and the levels."""
    groups = values.unflatten(1, (16, 16))
    zero_point = 2 ** (bits - 1)

    def nearest(x: Tensor) -> Tensor:
        return x.round().clamp(-zero_point, zero_point - 1)

    scales = _best_scale(groups, nearest, [-zero_point + step for step in (-0.4, 0, 0.4, 0.8)])
    unit, steps = _quantize_scales(scales, -(2 ** (scale_bits - 1)))
    levels = nearest(_divide(groups, unit * steps)) + zero_point
    return _fp16_bytes(unit), steps.flatten(1).to(torch.int8), levels.flatten(1).to(torch.uint8)


def _affine(values: Tensor, group_size: int, bits: int, scale_bits: int) -> tuple[Tensor, ...]:
    """Return the two units' bytes, each group's scale and minimum in them, and the levels."""
    groups = values.unflatten(1, (-1, group_size))
    top = 2**bits - 1
    low = groups.amin(2, keepdim=True).clamp(max=0)
    mean = groups.mean(2, keepdim=True)
    scale = (groups.amax(2, keepdim=True) - low) / top
    for _ in range(3):  # round, then refit the line through the levels
        levels = _divide(groups - low, scale).round().clamp(0, top)
        middle = levels.mean(2, keepdim=True)
        centered = levels - middle
        slope = _divide((centered * groups).sum(2, True), centered.square().sum(2, True))
        intercept = mean - slope * middle
        usable = (slope > 0) & (intercept <= 0)  # a minimum cannot be positive
        scale = slope.where(usable, scale)
        low = intercept.where(usable, low)
    unit, steps = _quantize_scales(scale, 2**scale_bits - 1)
    low_unit, low_steps = _quantize_scales(-low, 2**scale_bits - 1)
    levels = _divide(groups + low_unit * low_steps, unit * steps).round().clamp(0, top)
    units = torch.cat([_fp16_bytes(unit), _fp16_bytes(low_unit)], dim=1)
    return units, *(each.flatten(1).to(torch.uint8) for each in (steps, low_steps, levels))


def _q2_k(values: Tensor) -> list[Tensor]:
    units, scales, minima, levels = _affine(values, group_size=16, bits=2, scale_bits=4)
    return [scales | minima << 4, _pack(levels, 2, 32), units]


def _q3_k(values: Tensor) -> list[Tensor]:
    unit, steps, levels = _symmetric(values, bits=3, scale_bits=6)
    scales = [_pack(steps + 32, 4, 8), _pack((steps + 32) >> 4, 2, 4)]
    return [_pack(levels >> 2, 1, 32), _pack(levels, 2, 32), *scales, unit]


def _q4_or_5_k(bits: int, values: Tensor) -> list[Tensor]:
    units, scales, minima, levels = _affine(values, group_size=32, bits=bits, scale_bits=6)
    first_half = torch.cat([scales[:, :4], minima[:, :4]], 1)
    second_half = torch.cat([scales[:, 4:], minima[:, 4:]], 1)
    fields = [units, first_half | second_half >> 4 << 6, _pack(second_half, 4, 4)]
    if bits == 5:
        fields.append(_pack(levels >> 4, 1, 32))
    return [*fields, _pack(levels, 4, 32)]


def _q6_k(values: Tensor) -> list[Tensor]:
    unit, steps, levels = _symmetric(values, bits=6, scale_bits=8)
    return [_pack(levels, 4, 64), _pack(levels >> 4, 2, 32), steps.view(torch.uint8), unit]


def _iq4_scales(groups: Tensor) -> Tensor:
    targets = [-133.0, -127.0, -121.0, 113.0, 119.0]
    return _best_scale(groups, lambda x: _IQ4[torch.bucketize(x, _IQ4_EDGES)], targets)


def _iq4_levels(groups: Tensor, scales: Tensor) -> Tensor:
    return _pack(torch.bucketize(_divide(groups, scales), _IQ4_EDGES).flatten(1), 4, 16)


def _iq4_nl(values: Tensor) -> list[Tensor]:
    scale = _iq4_scales(values[:, None]).half().float()
    return [_fp16_bytes(scale), _iq4_levels(values[:, None], scale)]


def _iq4_xs(values: Tensor) -> list[Tensor]:
    groups = values.unflatten(1, (8, 32))
    unit, steps = _quantize_scales(_iq4_scales(groups), -32)
    scales = (steps.flatten(1) + 32).to(torch.uint8)
    levels = _iq4_levels(groups, unit * steps)
    return [_fp16_bytes(unit), _pack(scales >> 4, 2, 1), _pack(scales, 4, 1), levels]


ENCODERS: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_or_5_k, 4),
    "Q5_K": partial(_q4_or_5_k, 5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}
