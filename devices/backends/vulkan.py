"""Vulkan as a back end. Importing this takes torch's one slot for a further kind of device."""

import re
from contextlib import AbstractContextManager

import torch
import torchvulkan
from torch import Tensor

from devices.backends.base import Backend, UnavailableError
from devices.device import PCI_VENDORS, Device

_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader|basic render", re.IGNORECASE)


class Vulkan(Backend):
    """Any GPU with a Vulkan 1.3 driver, through torchvulkan."""

    name = "vulkan"
    kernels = ()
    mended = True
    fallback_warning = "torchvulkan.*CPU"
    _downloads = 0

    def devices(self) -> list[Device]:
        gpus = [torchvulkan.get_device_properties(i) for i in range(torchvulkan.device_count())]
        if not gpus:
            raise UnavailableError("no driver for Vulkan 1.3 is installed")
        return [
            Device(
                f"vulkan:{i}",
                gpu.name,
                gpu.total_memory,
                torchvulkan.mem_get_info(i)[0],
                vendor=PCI_VENDORS.get(gpu.vendor_id, hex(gpu.vendor_id)),
                software=bool(_SOFTWARE.search(gpu.name)),
            )
            for i, gpu in enumerate(gpus)
        ]

    def upload(self, tensor: Tensor, device: Device, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype).to(device.name)  # a GPU may lack the stored dtype

    def download(self, tensor: Tensor) -> Tensor:
        # torchvulkan saves its compiled shaders at a clean exit, which a worker never has.
        self._downloads += 1
        if self._downloads.bit_count() == 1:  # after 1, 2, 4, 8... downloads
            torchvulkan._C._save_pipeline_caches()
        return tensor.cpu()

    def current(self, device: Device) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = torchvulkan.device(device.index)
        return scope

    def has_bf16(self, device: Device) -> bool:
        return bool(torchvulkan.is_bf16_supported())

    def held_memory(self, device: Device) -> int:
        return int(torchvulkan.memory_allocated(device.index))

    def peak_memory(self, device: Device) -> int:
        peak: int = torchvulkan.max_memory_allocated(device.index)
        torchvulkan.reset_peak_memory_stats(device.index)
        return peak

    def release_memory(self, device: Device) -> None:
        torchvulkan.empty_cache()
