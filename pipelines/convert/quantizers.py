"""Encoders for the types that the `gguf` package can only decode.

Each takes fp32 values as [blocks, values per block], and mirrors a decoder in `devices.blocks`.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from devices.quant.decoders import IQ4_LEVELS

Nearest = Callable[[Tensor], Tensor]

_IQ4 = torch.tensor(IQ4_LEVELS, dtype=torch.float32)
_IQ4_EDGES = (_IQ4[1:] + _IQ4[:-1]) / 2


def _over(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator * torch.where(denominator == 0, 0, 1 / denominator)


def _pack(fields: Tensor, bits: int, run: int) -> Tensor:
    grouped = (fields.to(torch.uint8) & (2**bits - 1)).reshape(len(fields), -1, 8 // bits, run)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return torch.sum(grouped << shifts, 2, dtype=torch.uint8).flatten(1)


def _half_bytes(scale: Tensor) -> Tensor:
    return scale.half().flatten(1).view(torch.uint8)


def _extreme(values: Tensor, axis: int) -> Tensor:
    """The value that lies farthest from zero, with its sign."""
    return values.gather(axis, values.abs().argmax(axis, keepdim=True))


def _best_scale(groups: Tensor, nearest: Nearest, targets: list[float]) -> Tensor:
    """Map each group's extreme to each target in turn, refit by least squares, keep the best."""
    extreme = _extreme(groups, 2)
    best, explained = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for target in targets:
        levels = nearest(_over(groups, extreme / target))
        agreement = (levels * groups).sum(2, keepdim=True)
        scale = _over(agreement, levels.square().sum(2, keepdim=True))
        better = scale * agreement > explained
        best, explained = scale.where(better, best), (scale * agreement).where(better, explained)
    return best


def _two_tier(scales: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """One fp16 unit per block, and each group's scale as a whole number of them."""
    unit = (_extreme(scales, 1) / reach).half().float()
    return unit, _over(scales, unit).round().clamp(min(reach, 0), max(reach, -reach - 1))


def _symmetric(values: Tensor, bits: int, scale_bits: int) -> tuple[Tensor, Tensor, Tensor]:
    groups, half = values.unflatten(1, (16, 16)), 2 ** (bits - 1)

    def nearest(x: Tensor) -> Tensor:
        return x.round().clamp(-half, half - 1)

    scales = _best_scale(groups, nearest, [-half + step for step in (-0.4, 0, 0.4, 0.8)])
    unit, steps = _two_tier(scales, -(2 ** (scale_bits - 1)))
    levels = nearest(_over(groups, unit * steps)) + half
    return _half_bytes(unit), steps.flatten(1).to(torch.int8), levels.flatten(1).to(torch.uint8)


def _affine(values: Tensor, size: int, bits: int, scale_bits: int) -> tuple[Tensor, ...]:
    """The two units' bytes, each group's scale and minimum in those units, and the levels."""
    groups, top = values.unflatten(1, (-1, size)), 2**bits - 1
    low, mean = groups.amin(2, keepdim=True).clamp(max=0), groups.mean(2, keepdim=True)
    scale = (groups.amax(2, keepdim=True) - low) / top
    for _ in range(3):  # round, then refit the line through the levels
        levels = _over(groups - low, scale).round().clamp(0, top)
        middle = levels.mean(2, keepdim=True)
        centred = levels - middle
        slope = _over((centred * groups).sum(2, True), centred.square().sum(2, True))
        usable = (slope > 0) & (mean - slope * middle <= 0)  # a minimum cannot be positive
        scale, low = slope.where(usable, scale), (mean - slope * middle).where(usable, low)
    (unit, steps), (low_unit, lows) = (_two_tier(x, 2**scale_bits - 1) for x in (scale, -low))
    levels = _over(groups + low_unit * lows, unit * steps).round().clamp(0, top)
    whole = (each.flatten(1).to(torch.uint8) for each in (steps, lows, levels))
    return torch.cat([_half_bytes(unit), _half_bytes(low_unit)], dim=1), *whole


def _q2_k(values: Tensor) -> list[Tensor]:
    units, scales, minima, levels = _affine(values, 16, 2, 4)
    return [scales | minima << 4, _pack(levels, 2, 32), units]


def _q3_k(values: Tensor) -> list[Tensor]:
    unit, steps, levels = _symmetric(values, 3, 6)
    scales = _pack(steps + 32, 4, 8), _pack((steps + 32) >> 4, 2, 4)
    return [_pack(levels >> 2, 1, 32), _pack(levels, 2, 32), *scales, unit]


def _q4_or_5_k(bits: int, values: Tensor) -> list[Tensor]:
    units, scales, minima, levels = _affine(values, 32, bits, 6)
    early, late = (torch.cat([scales[:, h], minima[:, h]], 1) for h in (slice(4), slice(4, 8)))
    fifth = [_pack(levels >> 4, 1, 32)] if bits == 5 else []
    return [units, early | late >> 4 << 6, _pack(late, 4, 4), *fifth, _pack(levels, 4, 32)]


def _q6_k(values: Tensor) -> list[Tensor]:
    unit, steps, levels = _symmetric(values, 6, 8)
    return [_pack(levels, 4, 64), _pack(levels >> 4, 2, 32), steps.view(torch.uint8), unit]


def _iq4_scales(groups: Tensor) -> Tensor:
    targets = [-133.0, -127.0, -121.0, 113.0, 119.0]
    return _best_scale(groups, lambda x: _IQ4[torch.bucketize(x, _IQ4_EDGES)], targets)


def _iq4_levels(groups: Tensor, scales: Tensor) -> Tensor:
    return _pack(torch.bucketize(_over(groups, scales), _IQ4_EDGES).flatten(1), 4, 16)


def _iq4_nl(values: Tensor) -> list[Tensor]:
    scale = _iq4_scales(values[:, None]).half().float()
    return [_half_bytes(scale), _iq4_levels(values[:, None], scale)]


def _iq4_xs(values: Tensor) -> list[Tensor]:
    groups = values.unflatten(1, (8, 32))
    unit, steps = _two_tier(_iq4_scales(groups), -32)
    scales = (steps.flatten(1) + 32).to(torch.uint8)
    levels = _iq4_levels(groups, unit * steps)
    return [_half_bytes(unit), _pack(scales >> 4, 2, 1), _pack(scales, 4, 1), levels]


ENCODERS: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_or_5_k, 4),
    "Q5_K": partial(_q4_or_5_k, 5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}
