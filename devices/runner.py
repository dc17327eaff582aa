"""A module that has been placed, as a callable."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from devices.adapting import Adapter, Patches
from devices.device import OutOfMemoryError
from devices.graphs import Graphed, Outputs
from devices.runtime import Runtime


@dataclass(frozen=True, eq=False)
class Runner:
    """Host tensors go in; fp32 host tensors, the caller's own, come out."""

    module: nn.Module
    runtimes: Sequence[Runtime]  # inputs go to the first
    dtype: torch.dtype
    exact_inputs: Collection[str]
    graphed: Graphed | None
    adapter: Adapter
    after_pass: Sequence[Callable[[], None]]

    @property
    def runtime(self) -> Runtime:
        return self.runtimes[0]

    def __call__(self, patches: Sequence[Patches] = (), **inputs: Any) -> Outputs:
        """`patches` has each row's, if any row has some."""
        runtimes = self.runtimes
        fused = all(runtime.uses("fused_attention") for runtime in runtimes)
        attention = nullcontext() if fused else sdpa_kernel(SDPBackend.MATH)
        with self.runtime.backend.current(self.runtime.device), torch.inference_mode(), attention:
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
        runtime, uploaded = self.runtime, dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                dtype = torch.float32 if name in self.exact_inputs else self.dtype
                uploaded[name] = runtime.upload(dtype, value)
        recorded = recorded and runtime.uses("cuda_graphs")
        forward = self.graphed if self.graphed and recorded else self.module
        return tuple(runtime.backend.download(output).float() for output in forward(**uploaded))
