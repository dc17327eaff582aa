"""Lets the kernels see what the libraries' modules would hide from them."""

from diffusers.models.activations import GEGLU
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from devices.gating import gated_gelu


class _Gated(nn.Module):
    proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return gated_gelu(self.proj(x))


def tune(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, GEGLU):
            module.__class__ = _Gated
        elif isinstance(module, Upsample2D) and module.interpolate and module.use_conv:
            conv = module.conv if module.name == "conv" else module.Conv2d_0
            conv.follows_doubling = True
