"""Decides, from the settings and the devices found, which workers run and what sits where."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from devices.device import Device, DeviceInventory, KernelOptions, needs_own_process
from pipelines.checkpoints.memory import MemoryEstimate, estimate_model
from pipelines.specs.model import ModelSpec, UpscalerSpec, text_encoder_names
from server.config.placement import EVERY_DEVICE, ByComponent, PlacementSettings, WorkerSettings
from server.config.settings import Settings
from server.errors import StartupError
from server.planning.memory import (
    DoesNotFitError,
    MemoryPlan,
    Placement,
    PlacementRequest,
    cost,
    fit,
)

_PROCESS = 700 * 10**6  # a worker's RAM before any weights: torch and the libraries
_CARD_RESERVE = 300 * 10**6  # what a card's driver and libraries take outside torch's allocator

Wishes = dict[str, PlacementRequest]


@dataclass(frozen=True)
class WorkerPlan:
    index: int
    device: Device
    threads: int
    placements: dict[str, Placement] = field(default_factory=dict)  # by component
    memory_shares: dict[str, float] = field(default_factory=dict)  # by device name
    spare: dict[str, int] = field(default_factory=dict)  # likewise, in bytes
    problem: str | None = None  # why the model does not fit; such a worker never starts
    activation_memory: dict[str, int] = field(default_factory=dict)  # by device name, in bytes
    node: str = ""  # on which it runs, and whose devices have bare names here

    def full_name(self, name: str) -> str:
        """A device's, as the settings spell it."""
        return f"{self.node}/{name}" if self.node and "/" not in name else name

    @property
    def uses_cpu(self) -> bool:
        return "cpu" in self.memory_shares

    @property
    def devices(self) -> list[Device]:
        return list(
            dict.fromkeys(each for seat in self.placements.values() for each in seat.devices)
        )

    @property
    def remote_devices(self) -> list[Device]:
        """The devices that each get a process of their own."""
        return [device for device in self.devices if needs_own_process(device, self.devices)]

    def components_on(self, device: Device) -> list[str]:
        return [
            k
            for k, seat in self.placements.items()
            if device.name in (self.full_name(d.name) for d in seat.devices)
        ]


def _fraction(budget: int, own: int, everyones: list[int]) -> float:
    """A worker's weights, and an equal part of what all the weights leave free to work in."""
    free = max(0, budget - sum(everyones))
    return (own + free / len(everyones)) / max(1, sum(everyones) + free)


class _Planner:
    def __init__(
        self,
        settings: Settings,
        inventory: DeviceInventory,
        model: ModelSpec,
        needs: dict[str, MemoryEstimate],
        node: str = "",
    ) -> None:
        self.settings, self.inventory, self.model = settings, inventory.seen_from(node), model
        self.needs, self.node, self.cpu = needs, node, self.inventory.find("cpu")
        named = dict(settings.max_memory.root)
        general = named.pop(EVERY_DEVICE, None)
        self.limits = {device: int(general) for device in self.inventory.devices if general}
        limits = ((inventory.find(name), int(size)) for name, size in named.items())
        self.limits |= {d.seen_from(node): size for d, size in limits if d.node or not node}

    def find(self, name: str) -> Device:
        return self.inventory.find(name.strip().removeprefix(f"{self.node}/"))

    def by_component(self, table: ByComponent[Any]) -> dict[str, Any]:
        values, encoders = table.model_dump(exclude_none=True), text_encoder_names(self.model)
        if (text := values.pop("text_encoders", None)) is not None:
            listed = [text] * len(encoders) if isinstance(text, str) else text
            if len(listed) != len(encoders):
                what = "devices" if isinstance(table, PlacementSettings) else "values"
                raise StartupError(
                    f"text_encoders lists {len(listed)} {what}, but the model has {len(encoders)}"
                )
            values = dict(zip(encoders, listed, strict=True)) | values
        return values

    def placed(self, placement: PlacementSettings) -> dict[str, tuple[Device, ...]]:
        found = {}
        for component, names in self.by_component(placement).items():
            listed = [names] if isinstance(names, str) else names
            found[component] = tuple(map(self.find, listed))
            if not listed or len(set(found[component])) < len(listed):
                raise StartupError(f"the placement of {component} must list each device once")
        return found

    def wishes(self, worker: WorkerSettings) -> Wishes:
        devices = self.placed(worker.placement) | self.placed(self.settings.place)
        residencies = self.by_component(worker.weights) | self.by_component(self.settings.weights)
        own = (self.find(worker.device),)
        switches = {
            key: self.by_component(getattr(self.settings, key)) for key in vars(KernelOptions())
        }
        wishes = {}
        for name, needs in self.needs.items():
            chosen = KernelOptions(**{k: table.get(name, "auto") for k, table in switches.items()})
            where = devices.get(name, own)
            if self.settings.tuned and all(device.native for device in where):
                needs = replace(needs, compact=True)
            residency = residencies.get(name, "disk" if self.settings.low_memory else None)
            wishes[name] = PlacementRequest(needs, where, residency, chosen)
        split, used = wishes["diffusion"].devices, {d for w in wishes.values() for d in w.devices}
        if len(split) > 1 and (apart := [d.name for d in split if needs_own_process(d, used)]):
            raise StartupError(
                f"{apart[0]} needs a process of its own beside this worker's other devices, "
                "so it cannot hold part of a split denoiser"
            )
        return wishes

    def budget(self, device: Device, workers: int) -> int:
        """For weights and activations, when that many workers use the device."""
        limit = min(self.limits.get(device, device.memory), device.memory)
        free = device.memory if device.free is None else device.free
        if device == self.cpu:
            return (limit if device in self.limits else free) - workers * _PROCESS
        return limit if device in self.limits else free - workers * _CARD_RESERVE

    def load(self, wishes: Wishes) -> Counter[Device]:
        """What a worker would hold if memory were ample."""
        load: Counter[Device] = Counter()
        for wish in wishes.values():
            staying = cost(wish, wish.residency or "device", self.settings.precision)[0]
            load.update(dict.fromkeys(wish.devices, staying // len(wish.devices)))
        return load

    def plan(self, workers: list[WorkerSettings], threads: int) -> list[WorkerPlan]:
        everyones = [self.wishes(worker) for worker in workers]
        loads = [self.load(wishes) for wishes in everyones]
        on_cpu = sum(self.cpu in load for load in loads)
        # Workers map the same files, so the weights that wait in RAM are there once for all.
        ram = self.budget(self.cpu, len(workers)) - sum(load[self.cpu] for load in loads)
        plans = []
        for index, (worker, wishes, load) in enumerate(zip(workers, everyones, loads, strict=True)):
            budgets, shares = {}, {}
            for device, own in load.items():
                sharing = [each[device] for each in loads if device in each]
                budget = self.budget(device, len(workers if device == self.cpu else sharing))
                fraction = _fraction(budget, own, sharing)
                budgets[device] = int(budget * fraction)
                shares[device.name] = fraction * min(
                    1, self.limits.get(device, 2**63) / device.memory
                )
            own_threads = max(1, threads // (on_cpu if self.cpu in load else len(workers)))
            basics = index, self.find(worker.device), own_threads
            try:
                fitted = fit(wishes, budgets, ram + load[self.cpu], self.settings.precision)
            except DoesNotFitError as error:
                plans.append(WorkerPlan(*basics, problem=str(error), node=self.node))
            else:
                if self.settings.low_memory:
                    fitted = fitted.keeping_nothing()
                spare = {device.name: size for device, size in fitted.spare.items()}
                working = {device.name: size for device, size in fitted.working.items()}
                plans.append(
                    WorkerPlan(*basics, fitted.placements, shares, spare, None, working, self.node)
                )
        return plans

    def holds_denoiser(self, cards: list[Device]) -> bool:
        wishes = self.wishes(_worker(cards))
        budgets = {device: self.budget(device, 1) for device in self.load(wishes)}
        try:
            fitted: MemoryPlan = fit(wishes, budgets, 0, self.settings.precision)
        except DoesNotFitError:
            return False
        return fitted.placements["diffusion"].residency == "device"

    def default_workers(self) -> list[WorkerSettings]:
        """One per GPU, but none on one that is named only to hold a component.

        Cards that cannot hold a transformer alone join until they can. Those left over stream it.
        """
        placed = self.placed(self.settings.place)
        if "diffusion" in placed and not placed["diffusion"][0].node:
            return [_worker([placed["diffusion"][0]])]
        gpus = self.inventory.cards()
        named = {device for devices in placed.values() for device in devices}
        groups: list[list[Device]] = []
        waiting: list[Device] = []
        # Workers that change their model must be the same ones for every model.
        alone = self.model.family.unet or self.settings.models_dir or self.settings.models
        for card in [gpu for gpu in gpus if gpu not in named] or gpus[:1] or [self.cpu]:
            if alone or card.backend == "vulkan" or self.holds_denoiser([card]):
                groups.append([card])
            elif self.holds_denoiser(waiting := [*waiting, card]):
                groups.append(waiting)
                waiting = []
        return [_worker(cards) for cards in (*groups, *([card] for card in waiting))]


def _worker(cards: list[Device]) -> WorkerSettings:
    names = [card.name for card in cards]
    return WorkerSettings(device=names[0], placement=PlacementSettings(diffusion=names))


def plan_workers(
    settings: Settings,
    inventory: DeviceInventory,
    model: ModelSpec,
    upscaler: UpscalerSpec | None,
    threads: int,
    later: dict[str, MemoryEstimate] | None = None,
) -> list[WorkerPlan]:
    """A pure function. At least one of the workers fits. `later` is what requests will load."""
    planner = _Planner(settings, inventory, model, estimate_model(model, upscaler) | (later or {}))
    named = [WorkerSettings(device=name) for name in settings.device] or settings.workers
    by_node: dict[str, list[WorkerSettings]] = {}
    for worker in named or planner.default_workers():
        by_node.setdefault(worker.device.strip().rpartition("/")[0], []).append(worker)
    plans: list[WorkerPlan] = []
    for node, workers in by_node.items():
        there = _Planner(settings, inventory, model, planner.needs, node)
        own = there.plan(workers, settings.threads or (there.cpu.threads if node else 0) or threads)
        plans += [replace(plan, index=len(plans) + plan.index) for plan in own]
    if all(plan.problem for plan in plans) and not named and plans[0].device != planner.cpu:
        several = settings.models_dir or settings.models
        plans = planner.plan([_worker([planner.cpu])], threads) + (plans[1:] if several else [])
    if all(plan.problem for plan in plans):
        raise StartupError(plans[0].problem)
    return plans
