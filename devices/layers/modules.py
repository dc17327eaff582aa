"""The layers that stand in for torch's: a stored weight, and a kernel for it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from devices.kernels import cpu as native
from devices.kernels import im2col, winograd
from devices.layers.weight import StoredWeight, WeightStorage
from devices.memory import mmap_files
from devices.quant.tensor import QuantizedTensor, WeightData

_SMALLEST_VOCABULARY = 256  # smaller tables hold positions, and the libraries read them directly


@dataclass
class MemoryBudget:
    """Memory that kernels may spend on faster forms of weights."""

    remaining: int

    def take(self, size: int) -> bool:
        if size > self.remaining:
            return False
        self.remaining -= size
        return True


@dataclass(frozen=True)
class LayerConfig:
    """What the layers of one module may use."""

    upload: Callable[[Tensor], Tensor]  # a stored tensor, to the module's device and precision
    channels_last: bool = False
    winograd: MemoryBudget | None = None
    storage: WeightStorage = field(default_factory=WeightStorage)
    unfolds: bool = False
    native: bool = False

    @property
    def convolution(self) -> str:
        return "winograd" if self.winograd else "unfolded" if self.unfolds else "direct"

    def convert(self, stored: Tensor) -> Tensor:
        converted = self.upload(stored)
        (mmap_files.fetch if converted is stored else mmap_files.release)(stored)
        return converted


def _stored(source: nn.Module) -> WeightData:
    weight: Any = source.weight
    stored: WeightData = weight if isinstance(weight, QuantizedTensor) else weight.data
    return stored


class Layer(nn.Module, ABC):
    """A matrix, below, has any number of rows, and the weight's other axes flattened."""

    BIAS_SHAPE: ClassVar[tuple[int, ...]]  # in which a bias can be added to the output
    kept: StoredWeight | None = None  # None where the weight was converted once

    def __init__(self, source: nn.Linear | nn.Conv2d, kernels: LayerConfig) -> None:
        super().__init__()
        self.kernels, self.shape = kernels, tuple(source.weight.shape)
        self.bias = None if source.bias is None else kernels.upload(source.bias.data)

    def _resident(self, weight: Tensor) -> StoredWeight:
        storage = replace(self.kernels.storage, residency="device", upload=lambda placed: placed)
        return StoredWeight(weight.contiguous(), storage)

    @abstractmethod
    def dense_weight(self) -> Tensor: ...

    @abstractmethod
    def project(self, x: Tensor, matrix: Tensor) -> Tensor:
        """What the layer would give with that matrix for a weight, and no bias."""

    @abstractmethod
    def add_expanded(self, output: Tensor, narrow: Tensor, up: Tensor) -> None:
        """Add the second half of a low-rank product to the output."""

    @abstractmethod
    def with_weight(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]: ...


class Linear(Layer):
    BIAS_SHAPE = (-1,)

    def __init__(self, source: nn.Linear, kernels: LayerConfig) -> None:
        super().__init__(source, kernels)
        self.in_features, self.out_features = source.in_features, source.out_features
        stored = _stored(source)
        if (
            not kernels.native
            and isinstance(stored, Tensor)
            and kernels.storage.converts_once(stored)
        ):
            self.weight = kernels.convert(stored)
        else:
            self.kept = StoredWeight(stored, kernels.storage)
            self.weight = kernels.upload(torch.empty(0))  # some networks ask it for their dtype

    def forward(self, x: Tensor) -> Tensor:
        if self.kept is None:
            return functional.linear(x, self.weight, self.bias)
        return self.kept.linear(x, self.bias)

    def dense_weight(self) -> Tensor:
        return self.weight if self.kept is None else self.kept.whole()

    def project(self, x: Tensor, matrix: Tensor) -> Tensor:
        return functional.linear(x, matrix)

    def add_expanded(self, output: Tensor, narrow: Tensor, up: Tensor) -> None:
        output.view(-1, len(up)).addmm_(narrow.reshape(-1, up.shape[1]), up.T)

    def with_weight(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return partial(self._resident(weight).linear, bias=bias)


class Embedding(nn.Module):
    def __init__(self, source: nn.Embedding, kernels: LayerConfig) -> None:
        super().__init__()
        self.table = StoredWeight(_stored(source), kernels.storage)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table.look_up(tokens.flatten()).view(*tokens.shape, -1)


class Conv(Layer):
    BIAS_SHAPE = (-1, 1, 1)

    def __init__(self, source: nn.Conv2d, kernels: LayerConfig) -> None:
        """An attribute `follows_doubling` says that its input comes from nearest upsampling."""
        super().__init__(source, kernels)
        if source.padding_mode != "zeros":
            raise NotImplementedError(f"convolution with {source.padding_mode} padding")
        self.layout = torch.channels_last if kernels.channels_last else torch.contiguous_format
        padding: Any = source.padding
        self.geometry = (source.stride, padding, source.dilation, source.groups)
        self.stored = _stored(source)
        self.weight = kernels.upload(torch.empty(0))  # some networks ask it for their dtype
        self.direct: Tensor | None = None
        self.transformed: Tensor | None = None
        regular = source.kernel_size == (3, 3) and self.geometry == ((1, 1), (1, 1), (1, 1), 1)
        # Winograd's worth depends on the input's size, so such a layer waits for its first call.
        self.allowance = kernels.winograd if regular else None
        simple = self.geometry[2:] == ((1, 1), 1) and not isinstance(padding, str)
        self.native = kernels.native and simple and (self.allowance is not None or not regular)
        self.follows_doubling = hasattr(source, "follows_doubling")
        if self.native or not kernels.storage.converts_once(self.stored):
            self.kept = StoredWeight(self.stored, kernels.storage)
        elif self.allowance is None:
            self.stored = self._direct_weight()

    def _direct_weight(self) -> Tensor:
        if self.kept is not None:
            return self.kept.whole().contiguous(memory_format=self.layout)
        if self.direct is None:
            assert isinstance(self.stored, Tensor)
            self.direct = self.kernels.upload(self.stored).contiguous(memory_format=self.layout)
            mmap_files.release(self.stored)
        return self.direct

    def _winograd_weight(self, x: Tensor) -> Tensor | None:
        if self.allowance is None or not winograd.is_faster(self.stored.shape, x):
            return None
        if self.transformed is None and self.kept is None:
            assert isinstance(self.stored, Tensor)
            if self.allowance.take(winograd.transformed_bytes(self.stored)):
                self.transformed, self.direct = winograd.transform_weight(self.stored), None
                mmap_files.release(self.stored)
        if self.transformed is None and winograd.is_faster_for_one_call(x):
            return winograd.transform_weight(self._direct_weight())
        return self.transformed

    def _natively(self, x: Tensor, weight: WeightData) -> Tensor | None:
        if self.allowance is not None:
            # Upsampling to an odd size does not repeat every pixel.
            pairs = self.follows_doubling and x.shape[2] % 2 == x.shape[3] % 2 == 0
            return native.convolve(x, weight, self.bias, pairs)
        return native.convolve_unfolded(x, weight, self.bias, *self.geometry[:2])

    def forward(self, x: Tensor) -> Tensor:
        if (
            self.native
            and self.kept
            and (y := self._natively(x, self.kept.on_device())) is not None
        ):
            return y
        if (transformed := self._winograd_weight(x)) is not None:
            return winograd.convolve(x, transformed, self.bias)
        if self.kernels.unfolds:
            return im2col.convolve(x, self._direct_weight(), self.bias, *self.geometry)
        x = x.contiguous(memory_format=self.layout)
        return functional.conv2d(x, self._direct_weight(), self.bias, *self.geometry)

    def dense_weight(self) -> Tensor:
        if self.transformed is not None and isinstance(self.stored, Tensor):
            return self.kernels.upload(self.stored)
        return self._direct_weight()

    def project(self, x: Tensor, matrix: Tensor) -> Tensor:
        convolve: Any = im2col.convolve if self.kernels.unfolds else functional.conv2d
        projected: Tensor = convolve(x, matrix.reshape(-1, *self.shape[1:]), None, *self.geometry)
        return projected

    def add_expanded(self, output: Tensor, narrow: Tensor, up: Tensor) -> None:
        output.add_((narrow.movedim(1, -1) @ up.T).movedim(-1, 1))

    def with_weight(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        twin = copy.copy(self)
        vars(twin).pop("forward", None)
        twin.bias, twin.kept, twin.transformed = bias, None, None
        if self.native:
            twin.kept = self._resident(weight)
        else:
            twin.stored = twin.direct = weight.contiguous(memory_format=self.layout)
        twin.allowance = self.allowance and MemoryBudget(
            0
        )  # the copy would never give its share back
        return twin.forward


def supports_quantized(module: nn.Module, weight: QuantizedTensor) -> bool:
    """Whether `install` has a layer that can use this module's weight as it is."""
    if isinstance(module, nn.Embedding):
        return module.num_embeddings >= _SMALLEST_VOCABULARY and weight.row_step == 1
    return type(module) in (nn.Linear, nn.Conv2d)


def own_bytes(module: nn.Module) -> int:
    """Of a module that is not yet installed, without its children."""
    packed = [value for value in vars(module).values() if isinstance(value, QuantizedTensor)]
    return sum(each.nbytes for each in packed) + sum(p.nbytes for p in module.parameters(False))


def stored_bytes(module: nn.Module) -> int:
    return sum(map(own_bytes, module.modules()))


def replace_layers(
    module: nn.Module,
    kernels: LayerConfig,
    progress: Callable[[int], object],
    leave: Container[nn.Module] = (),
) -> nn.Module:
    """Swap in our layers throughout, and upload every other tensor. Progress is in stored bytes."""
    if module in leave:
        return module
    progress(own_bytes(module))
    if type(module) is nn.Linear:
        return Linear(module, kernels)
    if type(module) is nn.Conv2d:
        return Conv(module, kernels)
    large = type(module) is nn.Embedding and module.num_embeddings >= _SMALLEST_VOCABULARY
    if large and not kernels.storage.converts_once(_stored(module)):
        assert isinstance(module, nn.Embedding)
        return Embedding(module, kernels)
    for name, child in list(module.named_children()):
        setattr(module, name, replace_layers(child, kernels, progress, leave))
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(kernels.convert(parameter.data), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, kernels.storage.upload(buffer))  # rotary tables need their fp32
    return module
