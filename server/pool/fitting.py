"""Fits one worker's components into its budgets. A pure function of sizes."""

from collections.abc import Mapping
from dataclasses import dataclass

from devices.device import Device, Home, PrecisionName
from pipelines.catalog.sizes import Needs, gigabytes

_SMALL_SHARE = 0.05  # of a budget: too little to be worth streaming
_LARGE_ENCODER = 2**30
_LEAST_ACTIVATIONS = 0.25  # of the default picture's, as smaller pictures and tiles need


class DoesNotFitError(Exception):
    pass


@dataclass(frozen=True)
class Wish:
    needs: Needs
    devices: tuple[Device, ...]  # several split it by blocks
    home: Home | None = None  # None leaves it open


@dataclass(frozen=True)
class Seat:
    devices: tuple[Device, ...]
    home: Home
    shares: tuple[float, ...]  # of the weights, by device
    kept: tuple[int, ...]  # bytes that stay on each device although their home is elsewhere


@dataclass(frozen=True)
class Fit:
    seats: dict[str, Seat]
    spare: dict[Device, int]


def cost(wish: Wish, home: Home, precision: PrecisionName) -> tuple[int, int, int]:
    """On its devices: bytes that stay, and while it runs, streamed blocks and activations."""
    needs, on_host = wish.needs, wish.devices[0].name == "cpu"
    fp32 = precision == "fp32" or (precision == "auto" and on_host)
    activations = needs.activations * (4 if fp32 else 2)
    if home == "device":
        # A split can only cut between blocks, so each device needs room for one too many.
        rounding = needs.block * len(wish.devices) if len(wish.devices) > 1 else 0
        return needs.resident(on_host=on_host, fp32=fp32) + rounding, 0, activations
    if on_host and home == "ram":
        return needs.stored, 0, activations
    return needs.fixed, needs.staging, activations


@dataclass(frozen=True)
class _Problem:
    wishes: Mapping[str, Wish]
    budgets: Mapping[Device, int]
    precision: PrecisionName

    def spare(self, homes: Mapping[str, Home], activity: float = 1.0) -> dict[Device, int]:
        room = self.room(homes, activity)
        staying = cost(self.wishes["diffusion"], homes["diffusion"], self.precision)[0]
        for device, share in zip(self.wishes["diffusion"].devices, self.shares(room), strict=True):
            room[device] -= int(staying * share)
        return room

    def room(self, homes: Mapping[str, Home], activity: float = 1.0) -> dict[Device, int]:
        """Before the denoiser's weights. A device runs one component at a time."""
        room, peaks = dict(self.budgets), dict.fromkeys(self.budgets, 0)
        for name, wish in self.wishes.items():
            staying, staging, activations = cost(wish, homes[name], self.precision)
            for device in wish.devices:
                room[device] -= 0 if name == "diffusion" else staying
                peaks[device] = max(peaks[device], staging + int(activations * activity))
        return {device: size - peaks[device] for device, size in room.items()}

    def shares(self, room: Mapping[Device, int]) -> tuple[float, ...]:
        sizes = [max(1, room[device]) for device in self.wishes["diffusion"].devices]
        return tuple(size / sum(sizes) for size in sizes)

    def fits(self, homes: Mapping[str, Home], name: str) -> bool:
        spare = self.spare(homes)
        return all(spare[device] >= 0 for device in self.wishes[name].devices)

    def by_worth(self) -> list[str]:
        """A byte of the denoiser is read at every step, and one of the others once a picture."""

        def rank(name: str) -> tuple[int, int]:
            wish = self.wishes[name]
            small = wish.needs.stored < _SMALL_SHARE * self.budgets[wish.devices[0]]
            return (0 if small else 1 if name == "diffusion" else 2), wish.needs.stored

        return sorted(self.wishes, key=rank)

    def choose_homes(self) -> dict[str, Home]:
        """From the least that can run, each open component moves closer while there is room."""
        homes: dict[str, Home] = {name: wish.home or "disk" for name, wish in self.wishes.items()}
        self._require_room(homes)
        for widening in (False, True):  # on the CPU, all get into RAM before any grows to fp32
            for name in self.by_worth():
                wish = self.wishes[name]
                if wish.home is None and not _released_after_use(name, wish):
                    grows = wish.devices[0].name == "cpu" and not wish.needs.compact
                    closer: Home = "ram" if grows and not widening else "device"
                    if self._may_move(name, homes) and self.fits(homes | {name: closer}, name):
                        homes[name] = closer
        return homes

    def _may_move(self, name: str, homes: Mapping[str, Home]) -> bool:
        """Room that a streamed denoiser could use goes to nothing that is worth less."""
        order, denoiser, wish = self.by_worth(), self.wishes["diffusion"], self.wishes[name]
        on_host = denoiser.devices[0].name == "cpu"
        streamed = homes["diffusion"] == "disk" or (homes["diffusion"] == "ram" and not on_host)
        behind = order.index(name) > order.index("diffusion")
        return not (streamed and behind and wish.devices[0] in denoiser.devices)

    def _require_room(self, homes: Mapping[str, Home]) -> None:
        for device, spare in self.spare(homes, _LEAST_ACTIVATIONS).items():
            if spare < 0:
                budget = self.budgets[device]
                raise DoesNotFitError(
                    f"the model needs at least {gigabytes(budget - spare)} on {device.name}, "
                    f"where {gigabytes(max(0, budget))} is available"
                )


def _released_after_use(name: str, wish: Wish) -> bool:
    """On the CPU a quantised encoder computes from its file's pages, which return in no time."""
    large = wish.needs.compact and wish.needs.stored > _LARGE_ENCODER
    return large and name.startswith("text_encoder") and wish.devices[0].name == "cpu"


def fit(
    wishes: Mapping[str, Wish], budgets: Mapping[Device, int], ram: int, precision: PrecisionName
) -> Fit:
    """`ram` is what the host can hold of the weights that are streamed to other devices."""
    problem = _Problem(wishes, budgets, precision)
    homes = problem.choose_homes()
    ram -= sum(w.needs.stored for w in wishes.values() if w.home == "ram")
    for name in problem.by_worth():
        wish = wishes[name]
        open_on_card = wish.home is None and wish.devices[0].name != "cpu"
        if open_on_card and homes[name] == "disk" and wish.needs.stored <= ram:
            homes[name], ram = "ram", ram - wish.needs.stored
    spare = {device: max(0, size) for device, size in problem.spare(homes).items()}
    seats = {name: Seat(wish.devices, homes[name], (1.0,), (0,)) for name, wish in wishes.items()}
    denoiser, home = wishes["diffusion"], homes["diffusion"]
    streamed = cost(denoiser, home, precision)[1] > 0
    kept = tuple(spare[device] if streamed else 0 for device in denoiser.devices)
    seats["diffusion"] = Seat(denoiser.devices, home, problem.shares(problem.room(homes)), kept)
    if streamed:
        spare |= dict.fromkeys(denoiser.devices, 0)
    return Fit(seats, spare)
