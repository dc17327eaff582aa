"""The kernels, on tensors. Each gives None for arguments that it does not take."""

from collections.abc import Callable
from ctypes import c_double, c_long
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from devices.kernels import activations
from devices.native.library import library
from devices.quant.tensor import QuantizedTensor, WeightData, bytes_of

Pair = tuple[int, ...]

_KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, "Q8_0": 3, "Q4_0": 4}
_WORTH_COMPARING = 2**18  # values in a row; a smaller one would rather share the weight's widening


def _call(name: str, *arguments: object) -> None:
    def in_c(value: object) -> object:
        if isinstance(value, Tensor):
            return c_long(value.data_ptr())
        return c_long(value) if isinstance(value, int) else value

    if getattr(library(), name)(*map(in_c, (torch.get_num_threads(), *arguments))):
        raise MemoryError


def _plain(*tensors: Tensor | None) -> bool:
    return all(
        each is None or (type(each.data) is Tensor and each.is_cpu and each.dtype == torch.float32)
        for each in tensors
    )


def _kind(x: Tensor, weight: WeightData, bias: Tensor | None) -> int | None:
    if not (_plain(x, bias) and x.numel() and bytes_of(weight).is_contiguous()):
        return None
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return None
    if isinstance(weight, QuantizedTensor):
        return _KINDS.get(weight.kind) if weight.scale is None else None
    return _KINDS.get(weight.dtype)


def _into_rows(call: Callable[[Tensor, Tensor], None], x: Tensor, out: Tensor) -> None:
    """The two rows of a guided step are the same until they meet their prompts."""
    paired = len(x) % 2 == 0 and x.ndim > 2 and x[0].numel() >= _WORTH_COMPARING
    if not (paired and torch.equal(x[::2], x[1::2])):
        call(x, out)
        return
    for row in range(0, len(x), 2):
        call(x[row : row + 1], out[row])
        out[row + 1] = out[row]


def linear(x: Tensor, weight: WeightData, bias: Tensor | None) -> Tensor | None:
    kind, outputs, inputs = _kind(x, weight, bias), *weight.shape[:2]
    if kind is None or inputs % 8 or inputs != x.shape[-1]:
        return None
    out = x.new_empty(*x.shape[:-1], outputs)
    tokens = (x[0] if x.ndim > 2 else x).numel() // inputs  # of one picture
    large = tokens >= 256 and min(inputs, outputs) >= 256
    name = "large_linear" if large and not (tokens % 2 or inputs % 32 or outputs % 64) else "linear"

    def call(some: Tensor, to: Tensor) -> None:
        _call(name, some, bytes_of(weight), kind, bias, to, some.numel() // inputs, inputs, outputs)

    _into_rows(call, x.contiguous(), out)
    return out


def convolve(
    x: Tensor, weight: WeightData, bias: Tensor | None, pairs: bool = False
) -> Tensor | None:
    """3x3, with stride 1 and padding 1. `pairs` promises that each pixel is repeated 2x2."""
    kind, (images, inputs, height, width) = _kind(x, weight, bias), x.shape
    if kind is None or inputs % 16 or tuple(weight.shape[1:]) != (inputs, 3, 3):
        return None
    out = x.new_empty(images, height, width, weight.shape[0])

    def call(some: Tensor, to: Tensor) -> None:
        _call("convolve", some, bytes_of(weight), kind, bias, to, *some.shape, out.shape[3], pairs)

    _into_rows(call, x.permute(0, 2, 3, 1).contiguous(), out)
    return out.permute(0, 3, 1, 2)


def convolve_unfolded(
    x: Tensor, weight: WeightData, bias: Tensor | None, stride: Pair, padding: Pair
) -> Tensor | None:
    """As a linear layer on each output's patch, where those take less copying than the weight."""
    outputs, inputs, high, wide = weight.shape
    if high * wide > 1 and x[:, 0].numel() > 4 * outputs * stride[0] * stride[1]:
        return None
    if any(padding):
        x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    patches = x.permute(0, 2, 3, 1).unfold(1, high, stride[0]).unfold(2, wide, stride[1])
    pixels = linear(patches.flatten(3), weight.reshape((outputs, inputs * high * wide)), bias)
    return None if pixels is None else pixels.permute(0, 3, 1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor | None:
    if not (_plain(query, key, value) and query.ndim == 4 and query.numel() and key.numel()):
        return None
    batch, heads, queries, size = query.shape
    if size % 8 or not key.shape == value.shape == (batch, heads, key.shape[2], size):
        return None
    out = query.new_empty(batch, queries, heads, size).transpose(1, 2)
    tensors = [t if t.stride(3) == 1 else t.contiguous() for t in (query, key, value, out)]
    described = (c_long * 16)(*(n for t in tensors for n in (t.data_ptr(), *t.stride()[:3])))
    factor = c_double(size**-0.5 if scale is None else scale)
    _call("attend", described, batch, heads, queries, key.shape[2], size, factor)
    return out


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    silu: bool = False,
) -> Tensor | None:
    if weight is None or bias is None or not (_plain(x, weight, bias) and x.numel()):
        return None
    pixels, channels = x.movedim(1, -1), x.shape[1]
    if channels % 16 or channels % groups or not pixels.is_contiguous():
        return None
    out, sizes = x.new_empty(pixels.shape), (len(x), x[0, 0].numel(), channels, groups)
    affine = weight.contiguous(), bias.contiguous()
    _call("group_norm", pixels, *affine, out, *sizes, silu, c_double(eps))
    return out.movedim(-1, 1)


def geglu(x: Tensor) -> Tensor | None:
    if not (_plain(x) and x.numel()) or x.shape[-1] % 128:
        return None
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    _call("gated_gelu", x.contiguous(), out, x.numel() // x.shape[-1], out.shape[-1])
    return out


OVERRIDES: dict[object, Callable[..., Tensor | None]] = {
    functional.group_norm: group_norm,
    activations.geglu: geglu,
    activations.group_norm_silu: partial(group_norm, silu=True),
}
