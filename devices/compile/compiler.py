"""`torch.compile` for a network's repeated blocks and for decoding weights, in warm-up only."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from devices.compile.cuda_graphs import Outputs, shapes_of
from devices.kernels.compare import require_close
from devices.quant.decoders import DECODERS
from devices.quant.tensor import QuantizedTensor, WeightData

_VARIANTS = 1024  # of one function: blocks of each width, at each size
_Forward = Callable[..., Any]


def _decode(blocks: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    return DECODERS[kind](blocks).to(dtype)


def _any_length(function: _Forward, *args: Any, **kwargs: Any) -> Any:
    """One compilation then serves every batch size."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.ndim:
            torch._dynamo.maybe_mark_dynamic(value, 0)
    return function(*args, **kwargs)


class Compiler:
    """A device's. It is turned off by its first error or wrong result."""

    def __init__(self, give_up: Callable[[Exception], None], backend: Any = "inductor") -> None:
        self._give_up, self._backend = give_up, backend
        self.on, self.warming = True, False
        self._fused_decode: _Forward | None = None
        self._fused: set[tuple[str, torch.dtype]] = set()

    def compile(self, function: _Forward) -> _Forward:
        compiled = torch.compile(function, fullgraph=True, dynamic=False, backend=self._backend)
        return partial(_any_length, compiled)

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        """After it, what would need compiling runs uncompiled, in the whole process."""
        torch.compiler.set_stance("default")
        self.warming = True
        limits = {"recompile_limit": _VARIANTS, "accumulated_recompile_limit": _VARIANTS}
        try:
            with torch._dynamo.config.patch(limits):
                yield
        finally:
            self.warming = False
            torch.compiler.set_stance("eager_on_recompile")

    def agrees(self, run: Callable[[], Outputs], plain: Outputs) -> bool:
        if not all(each.isfinite().all() for each in plain):
            return False
        try:
            for found, expected in zip(run(), plain, strict=True):
                require_close(found, expected, expected.dtype)
        except torch.OutOfMemoryError:
            return False
        except Exception as error:
            self.on = False
            self._give_up(error)
        return self.on

    def dequantize(self, values: WeightData, dtype: torch.dtype) -> Tensor:
        """In one kernel, where a plain decoder takes a dozen. A compiled block has its own."""
        if not isinstance(values, QuantizedTensor) or values.scale is not None:
            return values.to(dtype)
        if torch.compiler.is_compiling() or not self.on:
            return values.to(dtype)
        key = values.kind, dtype
        if key not in self._fused and not self.warming:
            return values.to(dtype)
        decode = self._fused_decode = self._fused_decode or self.compile(_decode)

        def fused() -> Outputs:
            # A fresh view, since marking its length as variable must not outlast the call.
            return (decode(values.blocks.detach(), *key).view(values.shape),)

        if key in self._fused:
            return fused()[0]
        if self.agrees(fused, (plain := values.to(dtype),)):
            self._fused.add(key)
        return plain


class CompiledModule:
    """A module whose regions run compiled for the shapes of input that warm-up has shown it."""

    def __init__(self, module: nn.Module, regions: Iterable[nn.Module], compiler: Compiler) -> None:
        self._module, self._compiler, self._regions = module, compiler, list(regions)
        self._forwards: dict[type, _Forward] = {}
        self._warm: set[Hashable] = set()

    def _run(self, inputs: dict[str, Any]) -> Outputs:
        try:
            for region in self._regions:
                if (kind := type(region)) not in self._forwards:
                    self._forwards[kind] = self._compiler.compile(kind.forward)
                vars(region)["forward"] = partial(self._forwards[kind], region)
            outputs: Outputs = self._module(**inputs)
            return outputs
        finally:
            for region in self._regions:
                vars(region).pop("forward", None)

    def __call__(self, **inputs: Any) -> Outputs:
        key, compiler = shapes_of(inputs), self._compiler
        if compiler.on and key in self._warm:
            return self._run(inputs)
        plain: Outputs = self._module(**inputs)
        if compiler.on and compiler.warming and compiler.agrees(partial(self._run, inputs), plain):
            self._warm.add(key)
        return plain
