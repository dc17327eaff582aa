"""An opened device, and the tuned callables that modules become on it."""

import logging
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from devices import discovery, precision
from devices.checks import Checks
from devices.device import Device, OutOfMemoryError, PrecisionName
from devices.graphs import CudaRecorder, Graphed, Outputs
from devices.layers import Allowance, Kernels, install

log = logging.getLogger(__name__)

FAST_WEIGHTS_SHARE = 0.25  # of the memory, at most, for Winograd's larger weights


class Runtime:
    def __init__(
        self,
        device: Device,
        precision_name: PrecisionName = "auto",
        memory_share: float = 1.0,
        tuned: bool = True,
    ) -> None:
        self.device = device
        self.backend = backend = discovery.backends()[device.backend]()
        self.allowance = Allowance(int(device.memory * memory_share * FAST_WEIGHTS_SHARE))
        self.kernels = dict.fromkeys(backend.kernels, "on" if tuned else "off: by setting")
        self.graphed: list[Graphed] = []
        self._checked: set[torch.dtype] = set()
        with backend.current(device):
            if memory_share < 1:
                backend.limit_memory(device, memory_share)
            self.policy = precision.policy(
                backend.precision if precision_name == "auto" else precision_name,
                has_bf16=backend.has_bf16(device),
            )
        if self.policy.usual != torch.float32 and self.uses("winograd"):
            self.kernels["winograd"] = "off: fp32 only"

    def uses(self, kernel: str) -> bool:
        return self.kernels.get(kernel) == "on"

    def upload(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        kept = dtype if tensor.is_floating_point() else tensor.dtype
        return self.backend.upload(tensor, self.device, kept)

    def place(
        self,
        module: nn.Module,
        *,
        wide_range: bool = False,
        repeated: bool = False,
        exact_inputs: Collection[str] = (),
        progress: Callable[[int], object] = lambda _: None,
    ) -> "Runner":
        """Take over a module that returns a tuple of tensors.

        `wide_range` says that it overflows fp16, `repeated` that it is called many times with
        one shape, and `exact_inputs` names the inputs that must stay fp32.
        """
        dtype = self.policy.wide_range if wide_range else self.policy.usual
        with self.backend.current(self.device), torch.no_grad():
            self._check_kernels(dtype)
            allowance = self.allowance if self.uses("winograd") else None
            kernels = Kernels(partial(self.upload, dtype), self.uses("channels_last"), allowance)
            placed = install(module.eval(), kernels, progress)
        graphed = None
        if repeated and self.uses("cuda_graphs"):
            graphed = Graphed(placed, CudaRecorder, partial(self.turn_off, "cuda_graphs"))
            self.graphed.append(graphed)
        return Runner(self, placed, graphed, dtype, exact_inputs)

    def free_memory(self) -> bool:
        """Say whether more was freed than the allocator frees by itself before it gives up."""
        dropped = sum(graphed.drop() for graphed in self.graphed)
        self.backend.release_memory()
        return dropped > 0

    def _check_kernels(self, dtype: torch.dtype) -> None:
        if dtype in self._checked:
            return
        self._checked.add(dtype)
        checks = Checks(partial(self.upload, dtype), self.backend.download, dtype)
        for kernel in filter(self.uses, self.kernels):
            if kernel != "cuda_graphs":  # each graph is checked as it is recorded
                try:
                    getattr(checks, kernel)()
                except Exception as error:
                    self.turn_off(kernel, error)

    def turn_off(self, kernel: str, error: Exception) -> None:
        reason = " ".join(str(error).split())
        self.kernels[kernel] = f"off: {reason}"
        log.warning(
            "%s: using the plain kernel instead of %s: %s", self.device.name, kernel, reason
        )


class Runner:
    """A module on a device. Host tensors go in; fp32 host tensors, the caller's own, come out."""

    def __init__(
        self,
        runtime: Runtime,
        module: nn.Module,
        graphed: Graphed | None,
        dtype: torch.dtype,
        exact_inputs: Collection[str],
    ) -> None:
        self.runtime, self.dtype = runtime, dtype
        self._module, self._graphed, self._exact_inputs = module, graphed, exact_inputs

    def __call__(self, **inputs: Any) -> Outputs:
        runtime, backend = self.runtime, self.runtime.backend
        fused = runtime.uses("fused_attention")
        attention = nullcontext() if fused else sdpa_kernel(SDPBackend.MATH)
        with backend.current(runtime.device), torch.inference_mode(), attention:
            while True:
                try:
                    return self._run(inputs)
                except Exception as error:
                    if not backend.is_out_of_memory(error):
                        raise
                # Past the handler, the traceback no longer holds the failed pass's activations.
                if not runtime.free_memory():
                    raise OutOfMemoryError(f"{runtime.device.name} ran out of memory")

    def _run(self, inputs: dict[str, Any]) -> Outputs:
        runtime, uploaded = self.runtime, dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                dtype = torch.float32 if name in self._exact_inputs else self.dtype
                uploaded[name] = runtime.upload(dtype, value)
        forward = self._graphed if self._graphed and runtime.uses("cuda_graphs") else self._module
        return tuple(map(runtime.backend.download, forward(**uploaded)))
