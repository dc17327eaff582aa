"""An opened device: its precision, and the kernels that have proved right on it."""

import logging
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from devices import discovery, precision
from devices.backends import fallbacks
from devices.compile.compiler import Compiler
from devices.device import Device, LoraMode, PrecisionName, Residency, Switch
from devices.kernel_checks import KernelChecks
from devices.layers.modules import LayerConfig, MemoryBudget
from devices.layers.weight import WeightStorage

log = logging.getLogger(__name__)

FAST_WEIGHTS_SHARE = 0.25  # of the memory, at most, for Winograd's larger weights
_FP32_ONLY = ("winograd", "native")
_HOST_PIECE, _CARD_PIECE = 2**21, 2**25  # one fits the cache, the other saves launches


class Droppable(Protocol):
    def drop(self) -> bool:
        """Free what can be made again, and say whether a failed call is worth retrying."""


class Runtime:
    def __init__(
        self,
        device: Device,
        precision_name: PrecisionName = "auto",
        memory_share: float = 1.0,
        tuned: bool = True,
        spare: int | None = None,
        lora_mode: LoraMode = "auto",
    ) -> None:
        self.device = device
        self.backend = backend = discovery.backends()[device.backend]()
        most = int(device.memory * memory_share * FAST_WEIGHTS_SHARE)
        self.allowance = MemoryBudget(most if spare is None else min(most, spare))
        self.kernels = dict.fromkeys(backend.kernels, "on" if tuned else "off: by setting")
        for kernel in backend.kernels:
            if reason := backend.prepare(device, kernel, tuned):
                self.kernels[kernel] = f"off: {reason}"
        if backend.fallback_warning:
            fallbacks.count_warnings(backend.name, backend.fallback_warning)
        self.lora_mode, self.compiler = lora_mode, Compiler(partial(self.turn_off, "compile"))
        reserved = (
            self.allowance.remaining if self.uses("winograd") and not self.uses("native") else 0
        )
        self.spare = most if spare is None else spare - reserved
        self.turn = nullcontext() if backend.threads_may_overlap else threading.RLock()
        # Held during a pass on the main stream, as nothing that it uses may be freed meanwhile.
        self.main_stream = threading.RLock() if self.uses("side_stream") else nullcontext()
        self.droppable = WeakSet[Droppable]()
        self._checked: set[torch.dtype] = set()
        with backend.current(device):
            if memory_share < 1:
                backend.limit_memory(device, memory_share)
            self.policy = precision.policy(
                backend.precision if precision_name == "auto" else precision_name,
                has_bf16=backend.has_bf16(device),
            )

    def uses(self, kernel: str) -> bool:
        return self.kernels.get(kernel) == "on"

    def upload(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        kept = dtype if tensor.is_floating_point() else tensor.dtype
        return self.backend.upload(tensor, self.device, kept)

    def move(self, tensor: Tensor) -> Tensor:
        return self.backend.upload(tensor, self.device, tensor.dtype)

    def kernels_for(
        self, dtype: torch.dtype, residency: Residency, compact: bool, conv_direct: Switch = "auto"
    ) -> LayerConfig:
        self._check_kernels(dtype)
        on_host = self.device.name == "cpu"
        # A card has less memory to spare than the host, and widens a weight in next to no time.
        native = self.uses("native") and dtype == torch.float32
        widens = on_host and not compact and not native
        piece = _HOST_PIECE if on_host else _CARD_PIECE
        product = self.backend.stored_product if native or self.uses("stored_product") else None
        storage = WeightStorage(
            self.move, self.backend.download, dtype, widens, residency, piece, product
        )
        if self.uses("compile"):
            storage = replace(storage, dequantize=self.compiler.dequantize)
        allowance = None
        if self.uses("winograd") and dtype == torch.float32 and conv_direct != "on":
            allowance = self.allowance if widens else MemoryBudget(0)
        unfolds = conv_direct == "off"
        channels_last = self.uses("channels_last") and not unfolds
        upload = partial(self.upload, dtype)
        return LayerConfig(upload, channels_last, allowance, storage, unfolds, native)

    def free_memory(self) -> bool:
        """Say whether more was freed than the allocator frees by itself before it gives up."""
        with self.main_stream:
            dropped = sum(each.drop() for each in list(self.droppable))
            self.backend.release_memory(self.device)
        return dropped > 0

    def _check_kernels(self, dtype: torch.dtype) -> None:
        if dtype in self._checked:
            return
        self._checked.add(dtype)
        checks = KernelChecks(partial(self.upload, dtype), self.backend, dtype)
        for kernel in filter(self.uses, self.kernels):
            # Graphs and compiled code have no check here, as each is checked when it is made.
            if hasattr(checks, kernel) and (kernel not in _FP32_ONLY or dtype == torch.float32):
                try:
                    getattr(checks, kernel)()
                except Exception as error:
                    self.turn_off(kernel, error)

    def turn_off(self, kernel: str, error: Exception) -> None:
        reason = " ".join(str(error).split())
        self.kernels[kernel] = f"off: {reason}"
        self.backend.prepare(self.device, kernel, wanted=False)
        log.warning(
            "%s: using the plain kernel instead of %s: %s", self.device.name, kernel, reason
        )
