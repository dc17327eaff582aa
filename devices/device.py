"""What a device is called and what is known of it. Free of torch."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from devices.errors import UnknownDeviceError

PrecisionName = Literal["auto", "fp32", "fp16", "bf16"]
LoraMode = Literal["auto", "runtime", "merged"]
Residency = Literal["device", "ram", "disk"]  # where weights wait between uses
Switch = Literal["auto", "on", "off"]

PCI_VENDORS = {
    0x10DE: "nvidia",
    0x1002: "amd",
    0x8086: "intel",
    0x1ED5: "mthreads",
    0x106B: "apple",
}
_VENDOR_WORDS = {"advanced micro": "amd", "moore": "mthreads"}
PORTABLE = ("vulkan", "opencl")  # they reach the cards that other back ends reach, more slowly
_UNNUMBERED = ("cpu", "mps")
_OTHER_SPELLINGS = {"hip": "rocm", "sycl": "xpu", "metal": "mps", "mtl": "mps"}


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    memory: int
    free: int | None = field(default=None, compare=False)  # when it was found, if it can tell
    bf16: bool = field(default=True, compare=False)
    vendor: str | None = field(default=None, compare=False)
    software: bool = field(default=False, compare=False)  # a driver that computes on the processor
    threads: int | None = field(default=None, compare=False)  # a processor's
    native: bool = field(default=False, compare=False)  # it has our C kernels, which copy no weight

    @property
    def backend(self) -> str:
        return self.name.rpartition("/")[2].partition(":")[0]

    @property
    def node(self) -> str:
        """Empty on this machine."""
        return self.name.rpartition("/")[0]

    def seen_from(self, node: str) -> "Device":
        return replace(self, name=self.name.removeprefix(f"{node}/"))

    @property
    def index(self) -> int:
        return int(self.name.rpartition("/")[2].partition(":")[2] or 0)


@dataclass(frozen=True)
class KernelOptions:
    """How one component computes."""

    dtype: PrecisionName = "auto"
    flash_attention: Switch = "auto"
    conv_direct: Switch = "auto"


@dataclass(frozen=True)
class DeviceInventory:
    """The machine's devices, best first, and why each remaining back end has none."""

    devices: list[Device]
    unavailable: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, answers: Mapping[str, list[Device] | str]) -> "DeviceInventory":
        """From each back end's devices, or its reason for having none."""
        found = [d for answer in answers.values() if not isinstance(answer, str) for d in answer]
        reasons = {name: answer for name, answer in answers.items() if isinstance(answer, str)}
        return cls(sorted(found, key=lambda device: device.software), reasons)

    def find(self, spelling: str) -> Device:
        name = canonical_name(spelling)
        for device in self.devices:
            if device.name == name:
                return device
        backend = name.partition(":")[0]
        reason = f" ({self.unavailable[backend]})" if backend in self.unavailable else ""
        names = ", ".join(device.name for device in self.devices)
        raise UnknownDeviceError(f"no device {spelling!r}{reason}; this machine has: {names}")

    def seen_from(self, node: str) -> "DeviceInventory":
        """This machine's own devices have no name there."""
        if not node:
            return self
        reasons = {
            name.removeprefix(f"{node}/"): why
            for name, why in self.unavailable.items()
            if "/" in name
        }
        return DeviceInventory(
            [each.seen_from(node) for each in self.devices if each.node], reasons
        )

    def cards(self) -> list[Device]:
        """Those that may be used unasked. A vendor's all come from the first back end with any."""
        real = [
            each for each in self.devices if each.name != "cpu" and not (each.software or each.node)
        ]
        reaching = {each.vendor: each.backend for each in reversed(real)}
        return [d for d in real if d.backend not in PORTABLE or reaching[d.vendor] == d.backend]


def vendor_named(company: str) -> str:
    words = {name: name for name in PCI_VENDORS.values()} | _VENDOR_WORDS
    return next((name for word, name in words.items() if word in company.lower()), company)


def needs_own_process(device: Device, others: Iterable[Device]) -> bool:
    """torchvulkan makes itself torch's accelerator, and takes the slot that torch_musa needs."""
    rivals = (d for d in others if not d.node and d.backend not in ("cpu", *PORTABLE))
    return bool(device.node) or (device.backend == "vulkan" and any(rivals))


def streamed_block_limit(module_bytes: int) -> int:
    """The most that one block of a streamed module holds, unless it is a single layer."""
    return min(module_bytes // 8, 2**28)


def canonical_name(spelling: str) -> str:
    """`CUDA0`, `cuda` and `cuda:0` all name `cuda:0`. Another machine's come after `NODE/`."""
    if "/" in spelling:
        node, _, local = spelling.strip().rpartition("/")
        return f"{node}/{canonical_name(local)}"
    parts = re.fullmatch(r"([a-z]+)(?::?([0-9]{1,4}))?", spelling.strip().lower())
    if not parts:
        return spelling
    backend, index = _OTHER_SPELLINGS.get(parts[1], parts[1]), int(parts[2] or 0)
    return backend if backend in _UNNUMBERED and not index else f"{backend}:{index}"
