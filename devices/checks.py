"""Compares each tuned kernel with the plain one, on the device that is about to use it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from devices.layers import Allowance, Conv, Kernels

_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # TF32 needs 1e-3


class MismatchError(ArithmeticError):
    pass


def require_close(tuned: Tensor, plain: Tensor, dtype: torch.dtype) -> None:
    error = float((tuned.float() - plain.float()).norm() / plain.float().norm().clamp(min=1e-12))
    if not error < _TOLERANCE[dtype]:
        raise MismatchError(f"differs from the plain kernel by {error:.1e}")


@dataclass(frozen=True)
class Checks:
    """One method per kernel. Each raises if the kernel is wrong."""

    upload: Callable[[Tensor], Tensor]
    download: Callable[[Tensor], Tensor]
    dtype: torch.dtype

    def _convolution(self, kernels: Kernels) -> None:
        plain, x = nn.Conv2d(64, 72, 3, padding=1), torch.randn(2, 64, 18, 17)
        tuned = Conv(plain, kernels)(self.upload(x))
        require_close(self.download(tuned), plain(x), self.dtype)

    def channels_last(self) -> None:
        self._convolution(Kernels(self.upload, channels_last=True))

    def winograd(self) -> None:
        self._convolution(Kernels(self.upload, winograd=Allowance(2**30)))

    def fused_attention(self) -> None:
        query, key, value = torch.randn(3, 2, 4, 96, 40)
        padding = torch.arange(96).ge(77).mul(-1e4).expand(2, 4, 1, 96).contiguous()
        for mask in (None, padding):
            scores = query @ key.mT / 40**0.5 + (0 if mask is None else mask)
            tuned = functional.scaled_dot_product_attention(
                self.upload(query),
                self.upload(key),
                self.upload(value),
                None if mask is None else self.upload(mask),
            )
            require_close(self.download(tuned), scores.softmax(-1) @ value, self.dtype)
