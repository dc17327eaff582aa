"""Fits one worker's components into its memory budgets. It is a pure function of their sizes."""

from collections.abc import Mapping

from devices.device import Device, PrecisionName, Residency
from pipelines.checkpoints.memory import gigabytes
from server.planning.placements import (
    MemoryCost,
    MemoryPlan,
    Placement,
    PlacementRequest,
    is_denoiser,
    memory_cost,
)

_SMALL_SHARE = 0.05  # of a budget: a smaller component is not worth offloading
_LARGE_ENCODER = 2**30  # bytes
_MIN_ACTIVATIONS = 0.25  # of the default image's: enough for smaller images and for tiles

Residencies = dict[str, Residency]  # by component


class DoesNotFitError(Exception):
    """The model is too large for a device, even with everything offloaded that may be."""


def fit(
    requests: Mapping[str, PlacementRequest],
    budgets: Mapping[Device, int],
    ram: int,
    precision: PrecisionName,
) -> MemoryPlan:
    """Choose where each component's weights stay, or raise `DoesNotFitError`.

    Every component starts on the disk, and moves nearer to its device while there is room. `ram`
    is what the host has for this worker, including the weights that it offloads from GPUs.
    """
    solver = _Solver(requests, budgets, precision)
    solver.require_room()
    solver.promote(upcasting=False)
    solver.fill_ram(ram)
    solver.promote(upcasting=True)  # only now may weights on the CPU grow to fp32
    return solver.plan()


class _Solver:
    """Holds the residencies chosen so far, and computes the room that they leave.

    `activation_scale` is the fraction of a default image's activations to leave room for.
    """

    def __init__(
        self,
        requests: Mapping[str, PlacementRequest],
        budgets: Mapping[Device, int],
        precision: PrecisionName,
    ) -> None:
        self._requests = requests
        self._denoisers = {name: each for name, each in requests.items() if is_denoiser(name)}
        self._budgets = dict(budgets)
        self._precision = precision
        self._residencies: Residencies = {
            name: request.residency or "disk" for name, request in requests.items()
        }

    def require_room(self) -> None:
        """Raise `DoesNotFitError` if even a small image would not fit."""
        for device, spare in self._spare(_MIN_ACTIVATIONS).items():
            if spare < 0:
                budget = self._budgets[device]
                raise DoesNotFitError(
                    f"the model needs at least {gigabytes(budget - spare)} on {device.name}, "
                    f"where {gigabytes(max(0, budget))} is available"
                )

    def promote(self, *, upcasting: bool) -> None:
        """Move each component that the settings leave open onto its device, if there is room.

        On the CPU that takes two rounds: into RAM as it is stored, and then `upcasting` to fp32.
        """
        for name in self._by_priority():
            request = self._requests[name]
            can_upcast = request.on_cpu and not request.estimate.compact
            if request.residency or (upcasting and not can_upcast) or not self._may_promote(name):
                continue
            previous = self._residencies[name]
            self._residencies[name] = "ram" if can_upcast and not upcasting else "device"
            spare = self._spare()
            if any(spare[device] < 0 for device in request.devices):
                self._residencies[name] = previous

    def fill_ram(self, ram: int) -> None:
        """Move weights that are offloaded from GPUs into RAM, and charge the CPU's budget."""
        cpu = next((device for device in self._budgets if device.name == "cpu"), None)
        free = ram
        if cpu:
            free -= self._budgets[cpu] - self._spare()[cpu]
        on_gpus = [name for name in self._by_priority() if not self._requests[name].on_cpu]
        for name in on_gpus:
            if self._residencies[name] == "ram":
                free -= self._requests[name].estimate.stored
        for name in on_gpus:
            request = self._requests[name]
            movable = request.residency is None and self._residencies[name] == "disk"
            if movable and request.estimate.stored <= free:
                self._residencies[name] = "ram"
                free -= request.estimate.stored
        if cpu:
            self._budgets[cpu] -= max(0, self._spare()[cpu] - max(0, free))

    def plan(self) -> MemoryPlan:
        """Return the placements. Offloaded denoisers keep blocks in whatever room is spare."""
        spare = {device: max(0, size) for device, size in self._spare().items()}
        activation_memory = self._spare(activation_scale=0)
        placements = {}
        for name, request in self._requests.items():
            kept = tuple(self._kept(name, device, spare[device]) for device in request.devices)
            for device, size in zip(request.devices, kept, strict=True):
                activation_memory[device] -= size
            placements[name] = Placement(
                devices=request.devices,
                residency=self._residencies[name],
                shares=self._shares(name) if is_denoiser(name) else (1.0,),
                kept=kept,
                kernel_options=request.kernel_options,
            )
        for request in self._offloaded_denoisers().values():
            spare |= dict.fromkeys(request.devices, 0)
        return MemoryPlan(placements, spare, activation_memory)

    def _cost(self, name: str, residency: Residency | None = None) -> MemoryCost:
        residency = residency or self._residencies[name]
        return memory_cost(self._requests[name], residency, self._precision)

    def _room_for_denoisers(self, activation_scale: float) -> dict[Device, int]:
        """Return each device's room before the denoisers' weights are counted."""
        room = dict(self._budgets)
        peaks = dict.fromkeys(room, 0)  # a device runs one component at a time
        for name, request in self._requests.items():
            resident, staging, activations = self._cost(name)
            if is_denoiser(name):
                # A split can only cut between blocks, so each device needs room for one too many.
                is_split = len(request.devices) > 1
                resident = request.estimate.block if is_split and not staging else 0
            for device in request.devices:
                room[device] -= resident
                peaks[device] = max(peaks[device], staging + int(activations * activation_scale))
        return {device: size - peaks[device] for device, size in room.items()}

    def _shares(self, name: str, activation_scale: float = 1.0) -> tuple[float, ...]:
        """Divide a denoiser in proportion to room. The CPU gets only what the GPUs cannot take."""
        devices = self._requests[name].devices
        room = self._room_for_denoisers(activation_scale)
        on_gpus = {device: max(1, room[device]) for device in devices if device.name != "cpu"}
        weights = sum(
            self._cost(other, "device").resident
            for other, request in self._denoisers.items()
            if request.devices == devices
        )
        on_cpu = max(1, weights - sum(on_gpus.values()))
        sizes = [on_gpus.get(device, on_cpu) for device in devices]
        return tuple(size / sum(sizes) for size in sizes)

    def _spare(self, activation_scale: float = 1.0) -> dict[Device, int]:
        """Return each device's unused bytes, which are negative where it is overfull."""
        spare = self._room_for_denoisers(activation_scale)
        for name, request in self._denoisers.items():
            shares = self._shares(name, activation_scale)
            for device, share in zip(request.devices, shares, strict=True):
                spare[device] -= int(self._cost(name).resident * share)
        return spare

    def _offloaded_denoisers(self) -> dict[str, PlacementRequest]:
        return {
            name: request
            for name, request in self._denoisers.items()
            if request.is_offloaded(self._residencies[name])
        }

    def _kept(self, name: str, device: Device, spare: int) -> int:
        """Return a component's part of a device's spare bytes. Denoisers share them by size."""
        sizes = {
            other: request.estimate.stored
            for other, request in self._offloaded_denoisers().items()
            if device in request.devices
        }
        return spare * sizes[name] // sum(sizes.values()) if name in sizes else 0

    def _by_priority(self) -> list[str]:
        """Return the small components, then the denoisers, then the rest.

        A byte of a denoiser is read at every step, and a byte of the others once for each image.
        """

        def rank(name: str) -> tuple[int, int]:
            request = self._requests[name]
            size = request.estimate.stored
            if size < _SMALL_SHARE * self._budgets[request.devices[0]]:
                return 0, size
            return (1 if is_denoiser(name) else 2), size

        return sorted(self._requests, key=rank)

    def _may_promote(self, name: str) -> bool:
        if is_denoiser(name):
            return True
        request = self._requests[name]
        # On the CPU a quantized encoder computes from its file's pages, which return in no time.
        is_large = request.estimate.compact and request.estimate.stored > _LARGE_ENCODER
        if is_large and request.on_cpu and name.startswith("text_encoder"):
            return False
        # Room that a denoiser could use goes to nothing of a lower priority.
        order = self._by_priority()
        ahead = order[: order.index(name)]
        return not any(self._competes(other, request) for other in ahead if is_denoiser(other))

    def _competes(self, denoiser_name: str, request: PlacementRequest) -> bool:
        """Return whether a denoiser is short of room on the device that `request` wants."""
        denoiser = self._requests[denoiser_name]
        if request.devices[0] not in denoiser.devices:
            return False
        if denoiser.is_offloaded(self._residencies[denoiser_name]):
            return True
        spills = not denoiser.on_cpu and any(device.name == "cpu" for device in denoiser.devices)
        return spills and not request.on_cpu
