"""The Linear and the Conv that stand in for torch's: a stored weight, and a kernel for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from devices import winograd


@dataclass
class Allowance:
    """Memory that kernels may spend on faster forms of weights."""

    remaining: int

    def take(self, size: int) -> bool:
        if size > self.remaining:
            return False
        self.remaining -= size
        return True


@dataclass(frozen=True)
class Kernels:
    """What the layers of one module may use."""

    upload: Callable[[Tensor], Tensor]  # a stored tensor, to the module's device and precision
    channels_last: bool = False
    winograd: Allowance | None = None


class Linear(nn.Module):
    def __init__(self, source: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self.in_features, self.out_features = source.in_features, source.out_features
        self.weight = kernels.upload(source.weight.data)
        self.bias = None if source.bias is None else kernels.upload(source.bias.data)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Conv(nn.Module):
    def __init__(self, source: nn.Conv2d, kernels: Kernels) -> None:
        super().__init__()
        if source.padding_mode != "zeros":
            raise NotImplementedError(f"convolution with {source.padding_mode} padding")
        self.kernels = kernels
        self.layout = torch.channels_last if kernels.channels_last else torch.contiguous_format
        padding: Any = source.padding
        self.geometry = (source.stride, padding, source.dilation, source.groups)
        self.bias = None if source.bias is None else kernels.upload(source.bias.data)
        self.stored = source.weight.data
        self.direct: Tensor | None = None
        self.transformed: Tensor | None = None
        regular = source.kernel_size == (3, 3) and self.geometry == ((1, 1), (1, 1), (1, 1), 1)
        # Winograd's worth depends on the input's size, so such a layer waits for its first call.
        self.allowance = kernels.winograd if regular else None
        if self.allowance is None:
            self.stored = self._direct_weight()

    def _direct_weight(self) -> Tensor:
        if self.direct is None:
            self.direct = self.kernels.upload(self.stored).contiguous(memory_format=self.layout)
        return self.direct

    def forward(self, x: Tensor) -> Tensor:
        if self.allowance is not None and winograd.pays(self.stored, x):
            size = winograd.transformed_bytes(self.stored)
            if self.transformed is None and self.allowance.take(size):
                self.transformed, self.direct = winograd.transform_weight(self.stored), None
            if self.transformed is not None:
                return winograd.convolve(x, self.transformed, self.bias)
        x = x.contiguous(memory_format=self.layout)
        return functional.conv2d(x, self._direct_weight(), self.bias, *self.geometry)


def install(module: nn.Module, kernels: Kernels, progress: Callable[[int], object]) -> nn.Module:
    """Swap in our layers throughout, and upload every other tensor. Progress is in stored bytes."""
    progress(sum(parameter.nbytes for parameter in module.parameters(recurse=False)))
    if type(module) is nn.Linear:
        return Linear(module, kernels)
    if type(module) is nn.Conv2d:
        return Conv(module, kernels)
    for name, child in list(module.named_children()):
        setattr(module, name, install(child, kernels, progress))
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(kernels.upload(parameter.data), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, kernels.upload(buffer))
    return module
