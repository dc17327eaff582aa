"""Lets the kernels see what the libraries' modules would hide from them."""

from types import MethodType
from typing import Any

from diffusers import Transformer2DModel
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from devices.kernels.activations import geglu, group_norm_silu


class _Gated(nn.Module):
    proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return geglu(self.proj(x))


class _NormedSilu(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return group_norm_silu(input, self.num_groups, self.weight, self.bias, self.eps)


class Residual(nn.Module):
    """The library's usual `ResnetBlock2D`, whose norms have taken over its activations."""

    def forward(self: Any, x: Tensor, temb: Tensor | None) -> Tensor:
        change = self.conv1(self.norm1(x))
        if self.time_emb_proj is not None:
            change = change + self.time_emb_proj(self.nonlinearity(temb))[:, :, None, None]
        residual: Tensor = self.conv2(self.norm2(change))
        skip: Tensor = x if self.conv_shortcut is None else self.conv_shortcut(x)
        return skip + residual


def _is_usual(block: Any) -> bool:
    return (
        isinstance(block.nonlinearity, nn.SiLU)
        and (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
        and not (block.up or block.down or block.skip_time_act)
    )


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


def fuse_modules(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, GEGLU):
            module.__class__ = _Gated
        elif type(module) is ResnetBlock2D and _is_usual(module):
            module.norm1.__class__ = module.norm2.__class__ = _NormedSilu
            module.__class__ = Residual
        elif isinstance(module, Transformer2DModel):
            module._get_output_for_continuous_inputs = MethodType(_pixels_from_tokens, module)
        elif isinstance(module, Upsample2D) and module.interpolate and module.use_conv:
            conv = module.conv if module.name == "conv" else module.Conv2d_0
            conv.follows_doubling = True
