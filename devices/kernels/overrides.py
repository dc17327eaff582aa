"""Rewrites, while a network runs, the calls that a device cannot take or does better."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from devices.kernels.cpu import OVERRIDES

_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__)


def _complex_product(a: Tensor, b: Tensor) -> Tensor:
    (p, q), (r, s) = (torch.view_as_real(each).unbind(-1) for each in (a, b))
    return torch.view_as_complex(torch.stack([p * r - q * s, p * s + q * r], dim=-1))


class OpOverrideMode(TorchFunctionMode):
    """`narrow` avoids fp64 and complex arithmetic, which rotary embeddings use."""

    def __init__(self, attend: Callable[..., Tensor], narrow: bool, native: bool) -> None:
        super().__init__()
        self._attend, self._narrow = attend, narrow
        self._own = OVERRIDES if native else {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func in self._own and (result := self._own[func](*args, **kwargs)) is not None:
            return result
        if self._narrow:
            if kwargs.get("dtype") is torch.float64 and str(kwargs.get("device") or "cpu") != "cpu":
                kwargs = kwargs | {"dtype": torch.float32}
            if func in _PRODUCTS and all(isinstance(x, Tensor) and x.is_complex() for x in args):
                return _complex_product(*args)
            if func is torch._C._nn.pad_sequence and args[0][0].is_complex():
                pairs = [torch.view_as_real(each) for each in args[0]]
                return torch.view_as_complex(func(pairs, *args[1:], **kwargs))
        return func(*args, **kwargs)
