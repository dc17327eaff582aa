"""Finds the machine's devices."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import entry_points

from devices.backends import Backend, Cpu, Cuda, Mps, Musa, Rocm, Xpu
from devices.device import Device, Inventory

PLUGIN_GROUP = "latentd.backends"


def backends() -> dict[str, Callable[[], Backend]]:
    """Constructors by name, best first. Installed plug-ins rank just above the CPU."""
    found: dict[str, Callable[[], Backend]] = {b.name: b for b in (Cuda, Rocm, Musa, Xpu, Mps)}
    for plugin in entry_points(group=PLUGIN_GROUP):
        found[plugin.name] = lambda plugin=plugin: plugin.load()()  # type: ignore[misc]
    return found | {"cpu": Cpu}


def discover() -> Inventory:
    devices: list[Device] = []
    unavailable = {}
    for name, backend in backends().items():
        try:
            opened = backend()
            for device in sorted(opened.devices(), key=lambda device: -device.memory):
                with opened.current(device):
                    devices.append(replace(device, bf16=opened.has_bf16(device)))
        except Exception as error:  # one vendor's broken driver must not hide the others
            unavailable[name] = " ".join(str(error).split()) or type(error).__name__
    return Inventory(devices, unavailable)
