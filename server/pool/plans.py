"""Decides, from the settings and the devices found, which workers run and what sits where."""

from collections import Counter
from dataclasses import dataclass

from devices import host
from devices.device import Device, Inventory
from pipelines.catalog.parts import Model, Upscaler, components, text_encoder_names
from server.settings import Placement, Settings, StartupError, WorkerSettings


@dataclass(frozen=True)
class WorkerPlan:
    index: int
    device: Device
    placement: dict[str, Device]  # by component
    memory_shares: dict[str, float]  # by device name
    threads: int

    @property
    def uses_cpu(self) -> bool:
        return "cpu" in self.memory_shares


def _named(placement: Placement, encoders: list[str], inventory: Inventory) -> dict[str, Device]:
    names = placement.model_dump(exclude_none=True)
    if (text := names.pop("text_encoders", None)) is not None:
        listed = [text] * len(encoders) if isinstance(text, str) else text
        if len(listed) != len(encoders):
            raise StartupError(
                f"text_encoders lists {len(listed)} devices, but the model has {len(encoders)}"
            )
        names |= zip(encoders, listed, strict=True)
    return {component: inventory.find(name) for component, name in names.items()}


def _default_devices(inventory: Inventory, placed: dict[str, Device]) -> list[Device]:
    """One worker per GPU, but none on a GPU that is named only to hold a component."""
    if "diffusion" in placed:
        return [placed["diffusion"]]
    gpus = [device for device in inventory.devices if device.name != "cpu"]
    return (
        [gpu for gpu in gpus if gpu not in placed.values()] or gpus[:1] or [inventory.find("cpu")]
    )


def plan_workers(
    settings: Settings, inventory: Inventory, model: Model, upscaler: Upscaler | None
) -> list[WorkerPlan]:
    encoders, parts = text_encoder_names(model), components(model, upscaler)
    common = _named(settings.place, encoders, inventory)
    workers = (
        [WorkerSettings(device=name) for name in settings.device]
        or settings.workers
        or [WorkerSettings(device=device.name) for device in _default_devices(inventory, common)]
    )
    homes = [inventory.find(worker.device) for worker in workers]
    placements, loads = [], []
    for worker, home in zip(workers, homes, strict=True):
        named = _named(worker.placement, encoders, inventory) | common
        placements.append({component: named.get(component, home) for component in parts})
        load: Counter[str] = Counter()
        for component, device in placements[-1].items():
            load[device.name] += parts[component].header.parameters
        loads.append(load)
    total = sum(loads, Counter[str]())
    threads = settings.threads or host.thread_quota()
    sharing = sum("cpu" in load for load in loads)
    return [
        WorkerPlan(
            index,
            home,
            placement,
            {name: size / total[name] for name, size in load.items()},
            max(1, threads // (sharing if "cpu" in load else len(loads))),
        )
        for index, (home, placement, load) in enumerate(zip(homes, placements, loads, strict=True))
    ]
