"""`latentd doctor`: tries every device, and says what an unusable GPU needs."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from devices.device import PCI_VENDORS, Device, DeviceInventory, PrecisionName
from pipelines.checkpoints.memory import gigabytes
from server.config.settings import Settings
from server.ipc.child_process import ChildProcess
from server.pool.discovery import find_devices
from server.worker import entrypoints

_GPU_PCI_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators
_TORCH = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl"
_USE_VULKAN = "Or use Vulkan: install the GPU's Vulkan driver, and the extra latentd[vulkan]."


@dataclass(frozen=True)
class _Vendor:
    """What a vendor's GPUs need."""

    backend: str
    device_node: str  # a pattern for what its driver makes under /dev
    install: str  # how to get its back end
    hiding_variables: tuple[str, ...]  # in the environment, these can hide a GPU


_VENDORS = {
    "nvidia": _Vendor(
        backend="cuda",
        device_node="nvidiactl",
        install=f"{_TORCH}/cu130 (cu126 with a driver before 580)",
        hiding_variables=("CUDA_VISIBLE_DEVICES",),
    ),
    "amd": _Vendor(
        backend="rocm",
        device_node="kfd",
        install=f"{_TORCH}/rocm7.2 (some GPUs need HSA_OVERRIDE_GFX_VERSION)",
        hiding_variables=("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    ),
    "intel": _Vendor(
        backend="xpu",
        device_node="dri/renderD*",
        install=f"{_TORCH}/xpu, and Intel's compute runtime",
        hiding_variables=("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
    ),
    "mthreads": _Vendor(
        backend="musa",
        device_node="mtgpu*",
        install="install Moore Threads' own torch and torch_musa",
        hiding_variables=("MUSA_VISIBLE_DEVICES",),
    ),
}


def _vendors_on_the_bus(root: Path) -> set[str]:
    slots = (root / "sys/bus/pci/devices").glob("*")
    gpus = (slot for slot in slots if (slot / "class").read_text().startswith(_GPU_PCI_CLASSES))
    return {PCI_VENDORS.get(int((gpu / "vendor").read_text(), 16), "") for gpu in gpus}


def _remedy(vendor: _Vendor, root: Path) -> str:
    """Return the first thing that is missing between a vendor's GPU and torch."""
    node = vendor.device_node
    found = sorted((root / "dev").glob(node))
    if not found:
        return f"there is no /dev/{node}: install its driver, or pass it to the container"
    if not os.access(found[0], os.R_OK | os.W_OK):
        return f"this user may not open /dev/{node}: join the group that owns it"
    for variable in vendor.hiding_variables:
        if variable in os.environ:
            return f"{variable} may hide it; otherwise {vendor.install}"
    return vendor.install


def advice(inventory: DeviceInventory, root: Path = Path("/")) -> Iterator[str]:
    """Yield a paragraph for each vendor that has a GPU on the bus, but none in its back end."""
    for name in sorted(_vendors_on_the_bus(root) & _VENDORS.keys()):
        vendor = _VENDORS[name]
        if vendor.backend not in inventory.unavailable:
            continue
        reason = inventory.unavailable[vendor.backend]
        usable = [gpu.name for gpu in inventory.gpus() if gpu.vendor == name]
        alternative = f"Meanwhile it is {usable[0]}." if usable else _USE_VULKAN
        yield (
            f"A GPU by {name} has no {vendor.backend} device ({reason}).\n"
            f"  To fix it: {_remedy(vendor, root)}.\n"
            f"  {alternative}"
        )


async def _examine(device: Device, precision: PrecisionName) -> bool:
    """Run the conformance cases in a child process, and say whether they all passed."""
    label = ", a software driver" if device.software else ""
    print(f"{device.name}: {device.description}, {gigabytes(device.memory)}{label}", flush=True)
    child = ChildProcess(entrypoints.examine, device, precision)
    healthy = True
    try:
        while isinstance(message := await child.receive(), tuple):
            case, fault = message
            print(f"  {case}: FAILED: {fault}" if fault else f"  {case}: ok", flush=True)
            healthy = healthy and not fault
    finally:
        exit_code = await child.end()
    if message is None:
        print(f"  FAILED: its driver crashed (exit code {exit_code})")
        return False
    return healthy


async def doctor(settings: Settings) -> None:
    """Test the named devices, or all of them, and exit with status 1 if any fails."""
    inventory = await find_devices()
    devices = list(map(inventory.find, settings.device)) or inventory.devices
    healthy = [await _examine(device, settings.precision) for device in devices]
    print()
    for backend, reason in inventory.unavailable.items():
        print(f"No {backend} device: {reason}")
    for paragraph in advice(inventory):
        print(f"\n{paragraph}")
    if not all(healthy):
        sys.exit(1)
