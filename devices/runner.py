"""A module that has been placed, as a callable."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from devices.compile.compiler import CompiledModule
from devices.compile.cuda_graphs import CudaGraphRunner, Outputs, padded_batch_size
from devices.device import Switch
from devices.errors import OutOfMemoryError
from devices.kernels import cpu as native
from devices.kernels.attention import chunked_attention
from devices.kernels.overrides import OpOverrideMode
from devices.layers.lora import LoraManager, LoraPatches
from devices.runtime import Runtime


@dataclass(frozen=True, eq=False)
class ModelRunner:
    """Host tensors go in; fp32 host tensors, the caller's own, come out."""

    module: nn.Module
    runtimes: Sequence[Runtime]  # inputs go to the first
    dtype: torch.dtype
    exact_inputs: Collection[str]
    compiled: CompiledModule | None
    graph_runner: CudaGraphRunner | None
    adapter: LoraManager
    after_pass: Sequence[Callable[[], None]]
    flash_attention: Switch
    convolution: str
    side_stream: bool = False  # it runs beside the device's other networks, on a stream of its own

    @property
    def runtime(self) -> Runtime:
        return self.runtimes[0]

    @property
    def attention(self) -> str:
        if self.flash_attention == "off":
            return "plain"
        return "fused" if all(each.uses("fused_attention") for each in self.runtimes) else "chunked"

    @property
    def _native(self) -> bool:
        return any(runtime.uses("native") for runtime in self.runtimes)

    def describe(self) -> dict[str, str]:
        dtype = str(self.dtype).removeprefix("torch.")
        return {"dtype": dtype, "attention": self.attention, "convolution": self.convolution}

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **more: Any,
    ) -> Tensor:
        call = query, key, value, attn_mask, dropout_p, is_causal
        simple = attn_mask is None and not is_causal and self.attention == "fused"
        if simple and self._native:
            attended = native.attend(query, key, value, more.get("scale"))
            if attended is not None:
                return attended
        # A back end can only judge its own tensors.
        backends = {each.backend.name for each in self.runtimes}
        if self.attention == "fused" and (
            self.flash_attention == "on"
            or (len(backends) == 1 and self.runtime.backend.fuses(query, key, attn_mask, is_causal))
        ):
            return functional.scaled_dot_product_attention(*call, **more)
        return chunked_attention(*call, **more, whole=self.attention == "plain")

    def __call__(self, patches: Sequence[LoraPatches] = (), **inputs: Any) -> Outputs:
        """`patches` has each row's, if any row has some."""
        runtimes = self.runtimes
        narrow = any(runtime.backend.mended for runtime in runtimes)
        as_it_is = self.attention == "fused" and not narrow and not self._native
        mending = nullcontext() if as_it_is else OpOverrideMode(self._attend, narrow, self._native)
        backend = self.runtime.backend
        current = (backend.aside if self.side_stream else backend.current)(self.runtime.device)
        main = nullcontext() if self.side_stream else self.runtime.main_stream
        with self.runtime.turn, main, current, torch.inference_mode(), mending:
            while True:
                try:
                    with self.adapter.applying(patches):
                        return self._run(inputs, recorded=not patches)
                except Exception as error:
                    if not any(runtime.backend.is_out_of_memory(error) for runtime in runtimes):
                        raise
                finally:
                    for tidy in self.after_pass:
                        tidy()
                # Past the handler, the traceback no longer holds the failed pass's activations.
                if not sum(runtime.free_memory() for runtime in runtimes):
                    names = " or ".join(runtime.device.name for runtime in runtimes)
                    raise OutOfMemoryError(f"{names} ran out of memory")

    def _run(self, inputs: dict[str, Any], recorded: bool) -> Outputs:
        """Adapters hook into the layers, where neither a graph nor compiled code would see them."""
        runtime, uploaded = self.runtime, dict(inputs)
        graph_runner = self.graph_runner if runtime.uses("cuda_graphs") else None
        tuned = (graph_runner or self.compiled) if recorded else None
        spare = 0
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                if tuned:  # always a copy, as compiled code tells the caller's tensors from ours
                    spare = padded_batch_size(len(value)) - len(value)
                    value = torch.cat([value, *[value[-1:]] * spare])
                dtype = torch.float32 if name in self.exact_inputs else self.dtype
                uploaded[name] = runtime.upload(dtype, value)
        outputs = (tuned or self.module)(**uploaded)
        wanted = (output[:-spare] if spare else output for output in outputs)
        return tuple(runtime.backend.download(output).float() for output in wanted)
