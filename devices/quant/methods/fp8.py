"""8-bit floats, plain or with ComfyUI's scale beside each weight.

They are decoded by way of fp16's bits, because not every device has fp8 types.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from devices.quant.method import LayerHeader, QuantLayout, QuantMethod

if TYPE_CHECKING:
    from torch import Tensor

    from devices.quant.method import AuxTensors


class Fp8Method(QuantMethod):
    """What the two types of fp8 share."""

    block_size = 1
    block_bytes = 1
    file_suffix = ".safetensors"
    torch_dtype: str

    def detect(self, layer: LayerHeader) -> QuantLayout | None:
        if layer.weight.dtype == self.name and (scale := layer.row_scale()):
            return QuantLayout(layer.weight.shape, scale)
        return None

    def quantize(self, values: Tensor) -> Tensor:
        import torch

        return values.to(getattr(torch, self.torch_dtype)).view(torch.uint8)


class E4M3Method(Fp8Method):
    """Four bits of exponent and three of mantissa."""

    name = "F8_E4M3"
    torch_dtype = "float8_e4m3fn"
    max_value = 448.0

    def dequantize(self, blocks: Tensor, aux: AuxTensors) -> Tensor:
        import torch

        # Sign extension fills fp16's extra bit of exponent, which the mask clears again.
        bits = blocks.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return bits.view(torch.float16).float().mul_(256)  # the exponents' biases differ by 8


class E5M2Method(Fp8Method):
    """Five bits of exponent and two of mantissa: the upper byte of an fp16."""

    name = "F8_E5M2"
    torch_dtype = "float8_e5m2"
    max_value = 57344.0

    def dequantize(self, blocks: Tensor, aux: AuxTensors) -> Tensor:
        import torch

        return (blocks.to(torch.int16) << 8).view(torch.float16).float()


METHODS = {method.name: method for method in (E4M3Method(), E5M2Method())}
