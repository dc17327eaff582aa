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


def _memory_share(device: Device, own: int, everyones: list[int]) -> float:
    """A worker's weights, and an equal part of what all the weights leave free to work in."""
    free = max(0, device.memory - sum(everyones))
    return (own + free / len(everyones)) / (sum(everyones) + free)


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
        load: Counter[Device] = Counter()
        for component, device in placements[-1].items():
            full = settings.precision == "fp32" or (settings.precision, device.name) == (
                "auto",
                "cpu",
            )
            load[device] += parts[component].header.parameters * (4 if full else 2)
        loads.append(load)
    threads = settings.threads or host.thread_quota()
    on_cpu = [any(device.name == "cpu" for device in load) for load in loads]
    plans = []
    for index, load in enumerate(loads):
        shares = {
            device.name: _memory_share(
                device, own, [each[device] for each in loads if device in each]
            )
            for device, own in load.items()
        }
        own_threads = max(1, threads // (sum(on_cpu) if on_cpu[index] else len(loads)))
        plans.append(WorkerPlan(index, homes[index], placements[index], shares, own_threads))
    return plans
