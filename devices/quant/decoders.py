"""Decodes packed weights, on whichever device holds them.

Each decoder takes bytes as [blocks, bytes per block] and returns fp32, bit for bit as ggml does.
Half precision would round the scales of the k-quants, so the arithmetic is never done in it.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack bytes, `run` at a time: all their lowest fields come first, then the next."""
    runs, mask = packed.unflatten(1, (-1, run)), 2**bits - 1
    return torch.stack([(runs >> shift) & mask for shift in range(0, 8, bits)], dim=2).flatten(1)


def _scaled(levels: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each scale and offset serves an equal run of its block's levels."""
    groups = levels.float().unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None])
    if offsets is not None:
        groups.add_(offsets[..., None])
    return torch.flatten(groups, 1)


def _centred(levels: Tensor, middle: int) -> Tensor:
    return levels.view(torch.int8).sub_(middle)


@cache
def _iq4_table(device: torch.device) -> Tensor:
    return torch.tensor(IQ4_LEVELS, dtype=torch.float32).to(device)


def _iq4(packed: Tensor) -> Tensor:
    return _iq4_table(packed.device)[_fields(packed, 4, 16).int()]


def _five_bits(packed: Tensor) -> Tensor:
    return _fields(packed[:, 4:], 4, 16) | _fields(packed[:, :4], 1, 1) << 4


def _k_affine(blocks: Tensor, levels: Tensor) -> Tensor:
    """Q4_K and Q5_K keep eight scales and eight minima, of six bits each, in twelve bytes."""
    early, late = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    pairs = torch.stack([early & 63, late | early >> 6 << 4], dim=1).unflatten(2, (2, 4))
    scales, minima = (pairs[:, :, i].flatten(1) for i in range(2))
    return _scaled(levels, _half(blocks, 0) * scales, -_half(blocks, 2) * minima)


def _q2_k(b: Tensor) -> Tensor:
    scales, minima = b[:, :16] & 15, b[:, :16] >> 4
    return _scaled(_fields(b[:, 16:80], 2, 32), _half(b, 80) * scales, -_half(b, 82) * minima)


def _q3_k(b: Tensor) -> Tensor:
    levels = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    scales = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    return _scaled(_centred(levels, 4), _half(b, 108) * _centred(scales, 32))


def _q6_k(b: Tensor) -> Tensor:
    levels = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return _scaled(_centred(levels, 32), _half(b, 208) * b[:, 192:208].view(torch.int8))


def _iq4_xs(b: Tensor) -> Tensor:
    scales = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    return _scaled(_iq4(b[:, 8:]), _half(b, 0) * _centred(scales, 32))


def _e4m3(b: Tensor) -> Tensor:
    """By way of fp16's bits, since not every device has fp8. Only the exponent's bias differs."""
    bits = b.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "F8_E4M3": _e4m3,
    "F8_E5M2": lambda b: (b.to(torch.int16) << 8).view(torch.float16).float(),
    "Q8_0": lambda b: _scaled(b[:, 2:].view(torch.int8), _half(b, 0)),
    "Q4_0": lambda b: _scaled(_centred(_fields(b[:, 2:], 4, 16), 8), _half(b, 0)),
    "Q4_1": lambda b: _scaled(_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2)),
    "Q5_0": lambda b: _scaled(_centred(_five_bits(b[:, 2:]), 16), _half(b, 0)),
    "Q5_1": lambda b: _scaled(_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _k_affine(b, _fields(b[:, 16:], 4, 32)),
    "Q5_K": lambda b: _k_affine(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4),
    "Q6_K": _q6_k,
    "IQ4_NL": lambda b: _scaled(_iq4(b[:, 2:]), _half(b, 0)),
    "IQ4_XS": _iq4_xs,
}
