"""What a device is called and what is known of it. Free of torch."""

import re
from dataclasses import dataclass, field
from typing import Literal

PrecisionName = Literal["auto", "fp32", "fp16", "bf16"]
LoraMode = Literal["auto", "runtime", "merged"]
Home = Literal["device", "ram", "disk"]  # where weights wait between uses

_UNNUMBERED = ("cpu", "mps")
_OTHER_SPELLINGS = {"hip": "rocm", "sycl": "xpu", "metal": "mps", "mtl": "mps"}


class UnknownDeviceError(ValueError):
    pass


class OutOfMemoryError(RuntimeError):
    """The call did not fit. The device is still usable, and a smaller call may succeed."""


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    memory: int
    free: int | None = field(default=None, compare=False)  # when it was found, if it can tell
    bf16: bool = field(default=True, compare=False)

    @property
    def backend(self) -> str:
        return self.name.partition(":")[0]

    @property
    def index(self) -> int:
        return int(self.name.partition(":")[2] or 0)


@dataclass(frozen=True)
class Inventory:
    """The machine's devices, best first, and why each remaining back end has none."""

    devices: list[Device]
    unavailable: dict[str, str] = field(default_factory=dict)

    def find(self, spelling: str) -> Device:
        name = canonical_name(spelling)
        for device in self.devices:
            if device.name == name:
                return device
        backend = name.partition(":")[0]
        reason = f" ({self.unavailable[backend]})" if backend in self.unavailable else ""
        names = ", ".join(device.name for device in self.devices)
        raise UnknownDeviceError(f"no device {spelling!r}{reason}; this machine has: {names}")


def streamed_block_limit(module_bytes: int) -> int:
    """The most that one block of a streamed module holds, unless it is a single layer."""
    return min(module_bytes // 8, 2**28)


def canonical_name(spelling: str) -> str:
    """`CUDA0`, `cuda` and `cuda:0` all name `cuda:0`."""
    parts = re.fullmatch(r"([a-z]+)(?::?([0-9]{1,4}))?", spelling.strip().lower())
    if not parts:
        return spelling
    backend, index = _OTHER_SPELLINGS.get(parts[1], parts[1]), int(parts[2] or 0)
    return backend if backend in _UNNUMBERED and not index else f"{backend}:{index}"
