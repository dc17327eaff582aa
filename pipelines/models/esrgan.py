"""The ESRGAN (Wang et al. 2018) and compact Real-ESRGAN (Wang et al. 2021) networks.

Attribute names are those of Real-ESRGAN's files. Images are RGB in [0, 1].
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _leaky_relu(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, 0.2, inplace=True)


class _Dense(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        for i in range(5):
            self.add_module(f"conv{i + 1}", _conv(width + i * growth, growth if i < 4 else width))

    def forward(self, x: Tensor) -> Tensor:
        *growing, last = self.children()
        features = x
        for conv in growing:
            features = torch.cat([features, _leaky_relu(conv(features))], dim=1)
        return x.add(last(features), alpha=0.2)


class _ResidualInResidual(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = (_Dense(width, growth) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.rdb3(self.rdb2(self.rdb1(x))), alpha=0.2)


class Rrdb(nn.Module):
    """ESRGAN. The x2 and x1 networks first fold squares of `fold` pixels a side into channels."""

    def __init__(self, width: int, growth: int, blocks: int, doublings: int, fold: int) -> None:
        super().__init__()
        self.fold = fold
        self.doublings = doublings
        self.conv_first = _conv(3 * fold**2, width)
        self.body = nn.Sequential(*(_ResidualInResidual(width, growth) for _ in range(blocks)))
        self.conv_body = _conv(width, width)
        for i in range(doublings):
            self.add_module(f"conv_up{i + 1}", _conv(width, width))
        self.conv_hr = _conv(width, width)
        self.conv_last = _conv(width, 3)

    def forward(self, tile: Tensor) -> tuple[Tensor, ...]:
        x = self.conv_first(functional.pixel_unshuffle(tile, self.fold))
        x = x + self.conv_body(self.body(x))
        for i in range(self.doublings):
            doubled = functional.interpolate(x, scale_factor=2.0)
            x = _leaky_relu(self.get_submodule(f"conv_up{i + 1}")(doubled))
        return (self.conv_last(_leaky_relu(self.conv_hr(x))),)


class Compact(nn.Module):
    """A plain stack of convolutions, which adds detail to a nearest-neighbor enlargement."""

    def __init__(self, width: int, inner: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.body = nn.Sequential()
        for inputs in [3] + [width] * inner:
            self.body.append(_conv(inputs, width)).append(nn.PReLU(width))
        self.body.append(_conv(width, 3 * scale**2))

    def forward(self, tile: Tensor) -> tuple[Tensor, ...]:
        detail = functional.pixel_shuffle(self.body(tile), self.scale)
        return (detail + functional.interpolate(tile, scale_factor=float(self.scale)),)


ARCHITECTURES: dict[str, type[nn.Module]] = {"rrdb": Rrdb, "compact": Compact}
