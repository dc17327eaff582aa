"""Fits one worker's components into its budgets. A pure function of sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from devices.device import Device, KernelOptions, PrecisionName, Residency
from pipelines.checkpoints.memory import MemoryEstimate, gigabytes

_SMALL_SHARE = 0.05  # of a budget: too little to be worth streaming
_LARGE_ENCODER = 2**30
_LEAST_ACTIVATIONS = 0.25  # of the default picture's, as smaller pictures and tiles need

Residencies = dict[str, Residency]


class DoesNotFitError(Exception):
    pass


@dataclass(frozen=True)
class PlacementRequest:
    needs: MemoryEstimate
    devices: tuple[Device, ...]  # several split it by blocks
    residency: Residency | None = None  # None leaves it open
    switches: KernelOptions = KernelOptions()

    @property
    def on_host(self) -> bool:
        return [device.name for device in self.devices] == ["cpu"]

    def streams(self, residency: Residency) -> bool:
        return residency == "disk" or (residency == "ram" and not self.on_host)


@dataclass(frozen=True)
class Placement:
    devices: tuple[Device, ...]
    residency: Residency
    shares: tuple[float, ...]  # of the weights, by device
    kept: tuple[int, ...]  # bytes that stay on each device although their home is elsewhere
    switches: KernelOptions = KernelOptions()


@dataclass(frozen=True)
class MemoryPlan:
    placements: dict[str, Placement]
    spare: dict[Device, int]
    working: dict[Device, int]  # for activations, the spare bytes included

    def keeping_nothing(self) -> "MemoryPlan":
        """Room that is left over stays unused."""
        denoiser = self.placements["diffusion"]
        freed = dict(zip(denoiser.devices, denoiser.kept, strict=True))
        return MemoryPlan(
            self.placements | {"diffusion": replace(denoiser, kept=(0,) * len(denoiser.kept))},
            dict.fromkeys(self.spare, 0),
            {device: size + freed.get(device, 0) for device, size in self.working.items()},
        )


def _in_fp32(wish: PlacementRequest, precision: PrecisionName) -> bool:
    if wish.switches.dtype != "auto":
        return wish.switches.dtype == "fp32"
    if precision == "auto" and any(device.backend == "cpu" for device in wish.devices):
        return True
    overflows = wish.needs.overflows_fp16 and not all(device.bf16 for device in wish.devices)
    return precision == "fp32" or (overflows and precision != "bf16")


def cost(
    wish: PlacementRequest, residency: Residency, precision: PrecisionName
) -> tuple[int, int, int]:
    """The bytes that stay, in all; and on each device while it runs, blocks and activations."""
    needs, fp32 = wish.needs, _in_fp32(wish, precision)
    activations = needs.activations * (4 if fp32 else 2)
    if wish.streams(residency):
        return needs.fixed, needs.staging, activations
    if residency == "ram":
        return needs.stored, 0, activations
    return (
        needs.resident(on_host=[d.backend for d in wish.devices] == ["cpu"], fp32=fp32),
        0,
        activations,
    )


@dataclass(frozen=True)
class _Problem:
    wishes: Mapping[str, PlacementRequest]
    budgets: Mapping[Device, int]
    precision: PrecisionName

    def room(self, residencies: Residencies, activity: float = 1.0) -> dict[Device, int]:
        """Before the denoiser's weights. A device runs one component at a time."""
        room, peaks = dict(self.budgets), dict.fromkeys(self.budgets, 0)
        for name, wish in self.wishes.items():
            staying, staging, activations = cost(wish, residencies[name], self.precision)
            if name == "diffusion":
                # A split can only cut between blocks, so each device needs room for one too many.
                staying = wish.needs.block if len(wish.devices) > 1 and not staging else 0
            for device in wish.devices:
                room[device] -= staying
                peaks[device] = max(peaks[device], staging + int(activations * activity))
        return {device: size - peaks[device] for device, size in room.items()}

    def shares(self, residencies: Residencies, activity: float = 1.0) -> tuple[float, ...]:
        """In proportion to room, but the CPU gets only what the cards cannot take."""
        denoiser, room = self.wishes["diffusion"], self.room(residencies, activity)
        sizes = {device: max(1, room[device]) for device in denoiser.devices}
        on_cards = sum(size for device, size in sizes.items() if device.name != "cpu")
        rest = max(1, cost(denoiser, "device", self.precision)[0] - on_cards)
        wanted = [rest if device.name == "cpu" else size for device, size in sizes.items()]
        return tuple(size / sum(wanted) for size in wanted)

    def spare(self, residencies: Residencies, activity: float = 1.0) -> dict[Device, int]:
        room, denoiser = self.room(residencies, activity), self.wishes["diffusion"]
        staying = cost(denoiser, residencies["diffusion"], self.precision)[0]
        for device, share in zip(denoiser.devices, self.shares(residencies, activity), strict=True):
            room[device] -= int(staying * share)
        return room

    def by_worth(self) -> list[str]:
        """A byte of the denoiser is read at every step, and one of the others once a picture."""

        def rank(name: str) -> tuple[int, int]:
            wish = self.wishes[name]
            small = wish.needs.stored < _SMALL_SHARE * self.budgets[wish.devices[0]]
            return (0 if small else 1 if name == "diffusion" else 2), wish.needs.stored

        return sorted(self.wishes, key=rank)

    def bring_closer(self, residencies: Residencies, *, widening: bool) -> None:
        """Each open component moves onto its device if there is room."""
        for name in self.by_worth():
            wish = self.wishes[name]
            grows = wish.on_host and not wish.needs.compact
            if wish.residency or (widening and not grows) or not self._may_move(name, residencies):
                continue
            closer: Residency = "ram" if grows and not widening else "device"
            spare = self.spare(residencies | {name: closer})
            if all(spare[device] >= 0 for device in wish.devices):
                residencies[name] = closer

    def _may_move(self, name: str, residencies: Residencies) -> bool:
        order, denoiser, wish = self.by_worth(), self.wishes["diffusion"], self.wishes[name]
        # On the CPU a quantised encoder computes from its file's pages, which return in no time.
        large = wish.needs.compact and wish.needs.stored > _LARGE_ENCODER
        if large and wish.on_host and name.startswith("text_encoder"):
            return False
        # Room that the denoiser could use goes to nothing that is worth less.
        spills = not denoiser.on_host and any(each.name == "cpu" for each in denoiser.devices)
        wanting = denoiser.streams(residencies["diffusion"]) or (spills and not wish.on_host)
        behind = order.index(name) > order.index("diffusion")
        return not (wanting and behind and wish.devices[0] in denoiser.devices)

    def require_room(self, residencies: Residencies) -> None:
        for device, spare in self.spare(residencies, _LEAST_ACTIVATIONS).items():
            if spare < 0:
                budget = self.budgets[device]
                raise DoesNotFitError(
                    f"the model needs at least {gigabytes(budget - spare)} on {device.name}, "
                    f"where {gigabytes(max(0, budget))} is available"
                )

    def fill_ram(self, residencies: Residencies, ram: int) -> "_Problem":
        """Streamed weights move from the disk into RAM. Returns the problem with what is left."""
        host = next((device for device in self.budgets if device.name == "cpu"), None)
        left = ram - (self.budgets[host] - self.spare(residencies)[host] if host else 0)
        streamed = [name for name in self.by_worth() if not self.wishes[name].on_host]
        left -= sum(
            self.wishes[name].needs.stored for name in streamed if residencies[name] == "ram"
        )
        for name in streamed:
            wish = self.wishes[name]
            if wish.residency is None and residencies[name] == "disk" and wish.needs.stored <= left:
                residencies[name], left = "ram", left - wish.needs.stored
        if host is None:
            return self
        taken = max(0, self.spare(residencies)[host] - max(0, left))
        return replace(self, budgets={**self.budgets, host: self.budgets[host] - taken})


def fit(
    wishes: Mapping[str, PlacementRequest],
    budgets: Mapping[Device, int],
    ram: int,
    precision: PrecisionName,
) -> MemoryPlan:
    """`ram` is what the host has for this worker, with the weights that it streams to cards."""
    problem = _Problem(wishes, budgets, precision)
    residencies: Residencies = {name: wish.residency or "disk" for name, wish in wishes.items()}
    problem.require_room(residencies)
    problem.bring_closer(residencies, widening=False)
    problem = problem.fill_ram(residencies, ram)
    problem.bring_closer(residencies, widening=True)  # only now may weights on the CPU grow to fp32
    spare = {device: max(0, size) for device, size in problem.spare(residencies).items()}
    placements = {
        k: Placement(wish.devices, residencies[k], (1.0,), (0,), wish.switches)
        for k, wish in wishes.items()
    }
    denoiser, residency = wishes["diffusion"], residencies["diffusion"]
    kept = tuple(spare[device] if denoiser.streams(residency) else 0 for device in denoiser.devices)
    placements["diffusion"] = replace(
        placements["diffusion"], shares=problem.shares(residencies), kept=kept
    )
    working = problem.spare(residencies, activity=0)
    working |= {
        device: working[device] - size for device, size in zip(denoiser.devices, kept, strict=True)
    }
    if denoiser.streams(residency):
        spare |= dict.fromkeys(denoiser.devices, 0)
    return MemoryPlan(placements, spare, working)
