"""Finds the machine's devices."""

from collections.abc import Callable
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
            devices += sorted(backend().devices(), key=lambda device: -device.memory)
        except Exception as error:  # one vendor's broken driver must not hide the others
            unavailable[name] = " ".join(str(error).split()) or type(error).__name__
    return Inventory(devices, unavailable)
