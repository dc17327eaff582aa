"""Compares each tuned kernel with the plain one, on the device that is about to use it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from devices.backends.base import Backend
from devices.kernels import cpu as native
from devices.kernels.activations import geglu, group_norm_silu
from devices.kernels.attention import chunked_attention
from devices.kernels.compare import require_close
from devices.layers.modules import Conv, LayerConfig, MemoryBudget
from devices.quant.tensor import QuantizedTensor


@dataclass(frozen=True)
class KernelChecks:
    """One method per kernel. Each raises if the kernel is wrong."""

    upload: Callable[[Tensor], Tensor]
    backend: Backend
    dtype: torch.dtype

    def _convolution(self, kernels: LayerConfig) -> None:
        plain, x = nn.Conv2d(64, 72, 3, padding=1), torch.randn(2, 64, 18, 17)
        tuned = Conv(plain, kernels)(self.upload(x))
        require_close(self.backend.download(tuned), plain(x), self.dtype)

    def channels_last(self) -> None:
        self._convolution(LayerConfig(self.upload, channels_last=True))

    def winograd(self) -> None:
        self._convolution(LayerConfig(self.upload, winograd=MemoryBudget(2**30)))

    def native(self) -> None:
        self._convolution(LayerConfig(self.upload, winograd=MemoryBudget(0), native=True))
        self.stored_product()
        heads, x = torch.randn(3, 2, 3, 110, 40), torch.randn(2, 9, 7, 48).permute(0, 3, 1, 2)
        weight, bias = torch.randn(2, 48)
        for tuned, plain in (
            (
                native.attend(heads[0], heads[1], heads[2]),
                chunked_attention(heads[0], heads[1], heads[2]),
            ),
            (native.group_norm(x, 4, weight, bias), functional.group_norm(x, 4, weight, bias)),
            (
                native.group_norm(x, 4, weight, bias, 1, True),
                group_norm_silu(x, 4, weight, bias, 1),
            ),
            (native.geglu(wide := 3 * torch.randn(5, 256)), geglu(wide)),
        ):
            assert tuned is not None
            require_close(tuned, plain, self.dtype)

    def fused_attention(self) -> None:
        real = torch.arange(96).lt(77).expand(2, 4, 1, 96).contiguous()
        cases = (40, None, False), (64, None, True), (80, ~real * -1e4, False), (128, real, False)
        for head, mask, causal in cases:
            given = [*torch.randn(3, 2, 96, 4, head)]
            query, key, value = (self.upload(each).transpose(1, 2) for each in given)
            placed = None if mask is None else self.upload(mask)
            if self.backend.fuses(query, key, placed, causal):
                tuned = functional.scaled_dot_product_attention(
                    query, key, value, placed, 0, causal
                )
                query, key, value = (each.transpose(1, 2) for each in given)
                plain = chunked_attention(query, key, value, mask, 0, causal)
                require_close(self.backend.download(tuned), plain, self.dtype)

    def clblast(self) -> None:
        x, weight = torch.randn(2, 70, 96), torch.randn(40, 96)
        tuned = functional.linear(self.upload(x), self.upload(weight))
        require_close(self.backend.download(tuned), x @ weight.T, self.dtype)

    def stored_product(self) -> None:
        x = torch.randn(70, 96)
        for kind, size in (("Q4_0", 18), ("Q8_0", 34)):
            blocks = torch.randint(256, (120, size), dtype=torch.uint8)
            blocks[:, :2] = torch.rand(120, 1).half().view(torch.uint8)
            weight = QuantizedTensor(kind, blocks, (40, 96))
            tuned = self.backend.stored_product(self.upload(x), weight.moved(self.upload), None)
            assert tuned is not None
            require_close(self.backend.download(tuned), x @ weight.to(x.dtype).T, self.dtype)
