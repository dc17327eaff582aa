"""Calls the C kernels in `devices/native` on tensors.

Each function returns None for arguments that its kernel does not take, and torch's then runs.
"""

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
# Below this many values in a row, it is cheaper to dequantize the weight once for all the rows.
_MIN_DEDUPLICATED_ROW = 2**18


def _to_c(value: object) -> object:
    if isinstance(value, Tensor):
        return c_long(value.data_ptr())
    return c_long(value) if isinstance(value, int) else value


def _call(name: str, *arguments: object) -> None:
    """Call a kernel with the thread count first. A kernel fails only if it cannot allocate."""
    kernel = getattr(library(), name)
    failed = kernel(*map(_to_c, (torch.get_num_threads(), *arguments)))
    if failed:
        raise MemoryError


def _are_cpu_fp32(*tensors: Tensor | None) -> bool:
    return all(
        each is None or (type(each.data) is Tensor and each.is_cpu and each.dtype == torch.float32)
        for each in tensors
    )


def _kind(x: Tensor, weight: WeightData, bias: Tensor | None) -> int | None:
    if not (_are_cpu_fp32(x, bias) and x.numel() and bytes_of(weight).is_contiguous()):
        return None
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return None
    if isinstance(weight, QuantizedTensor):
        return _KINDS.get(weight.kind) if weight.scale is None else None
    return _KINDS.get(weight.dtype)


def _call_once_for_equal_rows(
    call: Callable[[Tensor, Tensor], None], x: Tensor, out: Tensor
) -> None:
    """Fill `out`, computing a pair of equal rows only once.

    The two rows of classifier-free guidance are equal up to the first cross-attention.
    """
    paired = len(x) % 2 == 0 and x.ndim > 2 and x[0].numel() >= _MIN_DEDUPLICATED_ROW
    if not (paired and torch.equal(x[::2], x[1::2])):
        call(x, out)
        return
    for row in range(0, len(x), 2):
        call(x[row : row + 1], out[row])
        out[row + 1] = out[row]


def linear(x: Tensor, weight: WeightData, bias: Tensor | None) -> Tensor | None:
    """Apply a linear layer, by Strassen's method if it is large."""
    kind = _kind(x, weight, bias)
    outputs, inputs = weight.shape[:2]
    if kind is None or inputs % 8 or inputs != x.shape[-1]:
        return None
    out = x.new_empty(*x.shape[:-1], outputs)
    tokens = (x[0] if x.ndim > 2 else x).numel() // inputs  # of one image
    large = tokens >= 256 and min(inputs, outputs) >= 256
    divides_in_halves = tokens % 2 == 0 and inputs % 32 == 0 and outputs % 64 == 0
    name = "large_linear" if large and divides_in_halves else "linear"

    def call(rows: Tensor, target: Tensor) -> None:
        _call(
            name,
            rows,
            bytes_of(weight),
            kind,
            bias,
            target,
            rows.numel() // inputs,
            inputs,
            outputs,
        )

    _call_once_for_equal_rows(call, x.contiguous(), out)
    return out


def convolve(
    x: Tensor, weight: WeightData, bias: Tensor | None, pairs: bool = False
) -> Tensor | None:
    """Apply a 3x3 convolution with stride 1 and padding 1, by Winograd's method.

    `pairs` promises that each pixel is repeated 2x2, as it is after nearest upsampling.
    """
    kind = _kind(x, weight, bias)
    images, inputs, height, width = x.shape
    if kind is None or inputs % 16 or tuple(weight.shape[1:]) != (inputs, 3, 3):
        return None
    out = x.new_empty(images, height, width, weight.shape[0])

    def call(rows: Tensor, target: Tensor) -> None:
        _call(
            "convolve", rows, bytes_of(weight), kind, bias, target, *rows.shape, out.shape[3], pairs
        )

    _call_once_for_equal_rows(call, x.permute(0, 2, 3, 1).contiguous(), out)
    return out.permute(0, 3, 1, 2)


def convolve_unfolded(
    x: Tensor, weight: WeightData, bias: Tensor | None, stride: Pair, padding: Pair
) -> Tensor | None:
    """Convolve by im2col, if copying the patches costs less than converting the weight would."""
    outputs, inputs, kernel_height, kernel_width = weight.shape
    if kernel_height * kernel_width > 1 and x[:, 0].numel() > 4 * outputs * stride[0] * stride[1]:
        return None
    if any(padding):
        x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    patches = (
        x.permute(0, 2, 3, 1).unfold(1, kernel_height, stride[0]).unfold(2, kernel_width, stride[1])
    )
    pixels = linear(
        patches.flatten(3), weight.reshape((outputs, inputs * kernel_height * kernel_width)), bias
    )
    return None if pixels is None else pixels.permute(0, 3, 1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor | None:
    """Compute attention without a mask, on tensors of shape [batch, heads, tokens, head size]."""
    if not (_are_cpu_fp32(query, key, value) and query.ndim == 4 and query.numel() and key.numel()):
        return None
    batch, heads, queries, head_dim = query.shape
    if head_dim % 8 or not key.shape == value.shape == (batch, heads, key.shape[2], head_dim):
        return None
    out = query.new_empty(batch, queries, heads, head_dim).transpose(1, 2)
    tensors = [t if t.stride(3) == 1 else t.contiguous() for t in (query, key, value, out)]
    addresses_and_strides: list[int] = []
    for tensor in tensors:
        addresses_and_strides += [tensor.data_ptr(), *tensor.stride()[:3]]
    described = (c_long * 16)(*addresses_and_strides)
    factor = c_double(head_dim**-0.5 if scale is None else scale)
    _call("attend", described, batch, heads, queries, key.shape[2], head_dim, factor)
    return out


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    silu: bool = False,
) -> Tensor | None:
    """Apply group normalization to a channels-last tensor, and then SiLU if asked."""
    if weight is None or bias is None or not (_are_cpu_fp32(x, weight, bias) and x.numel()):
        return None
    pixels = x.movedim(1, -1)
    channels = x.shape[1]
    if channels % 16 or channels % groups or not pixels.is_contiguous():
        return None
    out = x.new_empty(pixels.shape)
    sizes = len(x), x[0, 0].numel(), channels, groups
    affine = weight.contiguous(), bias.contiguous()
    _call("group_norm", pixels, *affine, out, *sizes, silu, c_double(eps))
    return out.movedim(-1, 1)


def geglu(x: Tensor) -> Tensor | None:
    """Multiply the first half of each row by the GELU of its second half."""
    if not (_are_cpu_fp32(x) and x.numel()) or x.shape[-1] % 128:
        return None
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    _call("gated_gelu", x.contiguous(), out, x.numel() // x.shape[-1], out.shape[-1])
    return out


OVERRIDES: dict[object, Callable[..., Tensor | None]] = {
    functional.group_norm: group_norm,
    activations.geglu: geglu,
    activations.group_norm_silu: partial(group_norm, silu=True),
}
