"""Finds the machine's devices."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec

from devices.backends.base import Backend, UnavailableError
from devices.backends.cpu import Cpu
from devices.backends.vendors import Cuda, Mps, Musa, Rocm, Xpu
from devices.device import Device, DeviceInventory

PLUGIN_GROUP = "latentd.backends"
_EXTRAS = {
    "vulkan": ("torchvulkan", "devices.backends.vulkan", "Vulkan"),
    "opencl": ("pyopencl", "devices.backends.opencl.backend", "OpenCl"),
}


def _extra(name: str) -> Backend:
    library, module, kind = _EXTRAS[name]
    if not find_spec(library):
        raise UnavailableError(f"the extra latentd[{name}] is not installed")
    opened: Backend = getattr(import_module(module), kind)()
    return opened


def backends() -> dict[str, Callable[[], Backend]]:
    """Constructors by name, best first. Installed plug-ins rank just below the vendors' own."""
    found: dict[str, Callable[[], Backend]] = {b.name: b for b in (Cuda, Rocm, Musa, Xpu, Mps)}
    for plugin in entry_points(group=PLUGIN_GROUP):
        found[plugin.name] = lambda plugin=plugin: plugin.load()()  # type: ignore[misc]
    return found | {name: partial(_extra, name) for name in _EXTRAS} | {"cpu": Cpu}


def devices_of(name: str) -> list[Device] | str:
    """Largest first; or the reason that there are none."""
    try:
        opened, found = backends()[name](), []
        for device in sorted(opened.devices(), key=lambda device: -device.memory):
            with opened.current(device):
                found.append(replace(device, bf16=opened.has_bf16(device)))
        return found
    except Exception as error:  # one vendor's broken driver must not hide the others
        return " ".join(str(error).split()) or type(error).__name__


def discover(names: Iterable[str] = ()) -> DeviceInventory:
    return DeviceInventory.of({name: devices_of(name) for name in names or backends()})
