"""`latentd doctor`: tries every device, and says what a card without one needs."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from devices.device import PCI_VENDORS, Device, DeviceInventory, PrecisionName
from pipelines.checkpoints.memory import gigabytes
from server.config.settings import Settings
from server.ipc.child_process import ChildProcess
from server.pool.discovery import find_devices
from server.worker import entrypoints

_CARD_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators
_TORCH = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl"
# By vendor: its back end, the device node that its driver makes, and how to get that back end.
_VENDORS = {
    "nvidia": ("cuda", "nvidiactl", f"{_TORCH}/cu130 (cu126 with a driver before 580)"),
    "amd": ("rocm", "kfd", f"{_TORCH}/rocm7.2 (some cards need HSA_OVERRIDE_GFX_VERSION)"),
    "intel": ("xpu", "dri/renderD*", f"{_TORCH}/xpu, and Intel's compute runtime"),
    "mthreads": ("musa", "mtgpu*", "install Moore Threads' own torch and torch_musa"),
}
_VISIBILITY = {
    "nvidia": ("CUDA_VISIBLE_DEVICES",),
    "amd": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "intel": ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
    "mthreads": ("MUSA_VISIBLE_DEVICES",),
}


def _vendors_present(root: Path) -> set[str]:
    slots = (root / "sys/bus/pci/devices").glob("*")
    cards = (slot for slot in slots if (slot / "class").read_text().startswith(_CARD_CLASSES))
    return {PCI_VENDORS.get(int((card / "vendor").read_text(), 16), "") for card in cards}


def advice(inventory: DeviceInventory, root: Path = Path("/")) -> Iterator[str]:
    """For each vendor that has a card on the bus, but no device of its own back end."""
    for vendor in sorted(_vendors_present(root) & _VENDORS.keys()):
        backend, node, remedy = _VENDORS[vendor]
        if backend not in inventory.unavailable:
            continue
        nodes = sorted((root / "dev").glob(node))
        if not nodes:
            remedy = f"there is no /dev/{node}: install its driver, or pass it to the container"
        elif not os.access(nodes[0], os.R_OK | os.W_OK):
            remedy = f"this user may not open /dev/{node}: join the group that owns it"
        elif hiding := [name for name in _VISIBILITY[vendor] if name in os.environ]:
            remedy = f"{hiding[0]} may hide it; otherwise {remedy}"
        reached = [card.name for card in inventory.cards() if card.vendor == vendor]
        other = "Or use Vulkan: install the card's Vulkan driver, and the extra latentd[vulkan]."
        yield (
            f"A card by {vendor} has no {backend} device ({inventory.unavailable[backend]}).\n"
            f"  To fix it: {remedy}.\n  {f'Meanwhile it is {reached[0]}.' if reached else other}"
        )


async def _examine(device: Device, precision: PrecisionName) -> bool:
    label = ", a software driver" if device.software else ""
    print(f"{device.name}: {device.description}, {gigabytes(device.memory)}{label}", flush=True)
    child, healthy = ChildProcess(entrypoints.examine, device, precision), True
    try:
        while isinstance(finding := await child.receive(), tuple):
            case, fault = finding
            print(f"  {case}: {f'FAILED: {fault}' if fault else 'ok'}", flush=True)
            healthy = healthy and not fault
    finally:
        code = await child.end()
    if finding is None:
        print(f"  FAILED: its driver crashed (exit code {code})")
    return healthy and finding is not None


async def doctor(settings: Settings) -> None:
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
