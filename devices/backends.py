"""Back ends: each lists its devices and moves tensors to and from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from devices import host
from devices.device import Device, PrecisionName


class UnavailableError(RuntimeError):
    """The back end has no device here. The message says why."""


class Backend(ABC):
    name: str
    precision: PrecisionName = "fp16"
    kernels: tuple[str, ...] = ("fused_attention",)
    threads_may_overlap = True  # one may upload while another computes

    @abstractmethod
    def devices(self) -> list[Device]: ...

    @abstractmethod
    def upload(self, tensor: Tensor, device: Device, dtype: torch.dtype) -> Tensor: ...

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def current(self, device: Device) -> AbstractContextManager[object]:
        """Make the device this thread's default, so that no other one gets a context."""
        return nullcontext()

    def copying(self, device: Device) -> AbstractContextManager[object]:
        """Uploads in this scope do not wait for the device's work. They are done when it ends."""
        return nullcontext()

    def finish(self, device: Device) -> None:
        """Wait for the work that this thread has queued, if `copying` can overtake it."""
        return

    def has_bf16(self, device: Device) -> bool:
        return False

    def limit_memory(self, device: Device, share: float) -> None:
        return

    def release_memory(self) -> None:
        return

    def is_out_of_memory(self, error: Exception) -> bool:
        # The CPU and MPS allocators, and cuBLAS and cuDNN, raise a plain RuntimeError.
        phrases = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
        return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
            phrase in str(error).lower() for phrase in phrases
        )


class Cpu(Backend):
    name = "cpu"
    precision = "fp32"
    kernels = ("channels_last", "fused_attention", "winograd")

    def devices(self) -> list[Device]:
        description = f"{host.processor_name()}, {host.thread_quota()} threads"
        return [Device("cpu", description, host.memory_limit(), host.free_memory())]

    def upload(self, tensor: Tensor, device: Device, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)

    def has_bf16(self, device: Device) -> bool:
        return True


class _CudaLike(Backend):
    """Vendors whose torch module mirrors `torch.cuda`."""

    torch_name: str
    _copy_stream: Any = None

    @property
    def api(self) -> Any:
        return getattr(torch, self.torch_name)

    def built_in(self) -> bool:
        return getattr(torch.version, self.name, None) is not None

    def devices(self) -> list[Device]:
        if not self.built_in():
            raise UnavailableError(f"torch {torch.__version__} is built without {self.name}")
        if not self.api.is_available():
            raise UnavailableError("no card is visible, or its driver is missing")
        cards = [self.api.get_device_properties(i) for i in range(self.api.device_count())]
        return [
            Device(f"{self.name}:{i}", card.name, card.total_memory, self._free_memory(i))
            for i, card in enumerate(cards)
        ]

    def _free_memory(self, index: int) -> int | None:
        try:
            return int(self.api.mem_get_info(index)[0])
        except (RuntimeError, AttributeError):  # not every Intel card can tell
            return None

    def upload(self, tensor: Tensor, device: Device, dtype: torch.dtype) -> Tensor:
        return tensor.to(f"{self.torch_name}:{device.index}", dtype)

    def current(self, device: Device) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = self.api.device(device.index)
        return scope

    @contextmanager
    def copying(self, device: Device) -> Iterator[None]:
        with self.current(device):
            # One stream for good, because the allocator keeps freed memory for the same stream.
            self._copy_stream = self._copy_stream or self.api.Stream()
            with self.api.stream(self._copy_stream):
                yield
            self._copy_stream.synchronize()

    def finish(self, device: Device) -> None:
        self.api.current_stream(device.index).synchronize()

    def has_bf16(self, device: Device) -> bool:
        return bool(self.api.is_bf16_supported())

    def limit_memory(self, device: Device, share: float) -> None:
        if hasattr(self.api, "set_per_process_memory_fraction"):  # XPU has it from torch 2.10
            self.api.set_per_process_memory_fraction(share, device.index)

    def release_memory(self) -> None:
        self.api.empty_cache()


class Cuda(_CudaLike):
    name = torch_name = "cuda"
    kernels = ("channels_last", "fused_attention", "cuda_graphs")

    def has_bf16(self, device: Device) -> bool:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


class Rocm(_CudaLike):
    name, torch_name = "rocm", "cuda"

    def built_in(self) -> bool:
        return torch.version.hip is not None


class Musa(_CudaLike):
    name = torch_name = "musa"

    def built_in(self) -> bool:
        return hasattr(torch, "musa")  # importing torch loads torch_musa where it is installed


class Xpu(_CudaLike):
    name = torch_name = "xpu"


class Mps(Backend):
    name = "mps"
    threads_may_overlap = False

    def devices(self) -> list[Device]:
        if not torch.backends.mps.is_available():
            raise UnavailableError("needs macOS on Apple silicon")
        return [Device("mps", host.processor_name(), torch.mps.recommended_max_memory())]

    def upload(self, tensor: Tensor, device: Device, dtype: torch.dtype) -> Tensor:
        return tensor.to("mps", dtype)

    def limit_memory(self, device: Device, share: float) -> None:
        torch.mps.set_per_process_memory_fraction(share)

    def release_memory(self) -> None:
        torch.mps.empty_cache()
