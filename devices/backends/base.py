"""A back end lists its devices, and moves tensors to and from them."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from devices.device import Device, PrecisionName
from devices.quant.tensor import WeightData


class UnavailableError(RuntimeError):
    """The back end has no device here. The message says why."""


class Backend(ABC):
    name: str
    precision: PrecisionName = "fp16"
    kernels: tuple[str, ...] = ("fused_attention",)
    threads_may_overlap = True  # one may upload while another computes
    mended = False  # it lacks something that networks use: see `Mending`
    fallback_warning: str | None = None  # matches what it says when the host computes instead
    out_of_memory_phrases: tuple[str, ...] = ()

    @abstractmethod
    def devices(self) -> list[Device]: ...

    @abstractmethod
    def upload(self, tensor: Tensor, device: Device, dtype: torch.dtype) -> Tensor: ...

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def current(self, device: Device) -> AbstractContextManager[object]:
        """Make the device this thread's default, so that no other one gets a context."""
        return nullcontext()

    def aside(self, device: Device) -> AbstractContextManager[object]:
        """As `current`, and the work may overlap with what other threads queue later."""
        return self.current(device)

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

    def held_memory(self, device: Device) -> int | None:
        """What this process has taken of the device, where that is known."""
        return None

    def peak_memory(self, device: Device) -> int | None:
        """The most that tensors have held since the last call, where that is known."""
        return None

    def release_memory(self, device: Device) -> None:
        return

    def prepare(self, device: Device, kernel: str, wanted: bool) -> str | None:
        """Turn one of `kernels` on or off, or say why the device does without it."""
        return None

    def fuses(self, query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> bool:
        """Whether torch's attention is right for these, and needs no matrix of all the scores."""
        return True

    def stored_product(self, x: Tensor, weight: WeightData, bias: Tensor | None) -> Tensor | None:
        """A linear layer on a weight in its stored form, if there is a kernel for that form."""
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        # The CPU and MPS allocators, and cuBLAS and cuDNN, raise a plain RuntimeError.
        phrases = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
        return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
            phrase in str(error).lower() for phrase in (*phrases, *self.out_of_memory_phrases)
        )
