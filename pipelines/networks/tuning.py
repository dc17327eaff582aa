"""Lets the kernels see what the libraries' modules would hide from them."""

from types import MethodType
from typing import Any

from diffusers import Transformer2DModel
from diffusers.models.activations import GEGLU
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from devices.gating import gated_gelu


class _Gated(nn.Module):
    proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return gated_gelu(self.proj(x))


def _pixels_from_tokens(
    block: Any,
    hidden_states: Tensor,
    residual: Tensor,
    batch_size: int,
    height: int,
    width: int,
    inner_dim: int,
) -> Tensor:
    """Tokens are channels-last pixels already. The library's method transposes them."""
    linear = block.use_linear_projection
    tokens = block.proj_out(hidden_states) if linear else hidden_states
    pixels = tokens.reshape(batch_size, height, width, -1).permute(0, 3, 1, 2)
    return residual.add(pixels if linear else block.proj_out(pixels))


def tune(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, GEGLU):
            module.__class__ = _Gated
        elif isinstance(module, Transformer2DModel):
            module._get_output_for_continuous_inputs = MethodType(_pixels_from_tokens, module)
        elif isinstance(module, Upsample2D) and module.interpolate and module.use_conv:
            conv = module.conv if module.name == "conv" else module.Conv2d_0
            conv.follows_doubling = True
