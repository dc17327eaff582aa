"""`latentd devices`: the devices, and where `latentd serve` would put each component."""

from server.pool.plans import plan_workers
from server.service import find_devices, find_models
from server.settings import Settings


async def list_devices(settings: Settings) -> None:
    offer, inventory = find_models(settings), await find_devices()
    plans = plan_workers(settings, inventory, offer.model, offer.upscaler)
    rows = [("NAME", "DESCRIPTION", "MEMORY", "WOULD HOLD")]
    for device in inventory.devices:
        seats = [
            f"worker {plan.index}: {', '.join(parts)}"
            for plan in plans
            if (parts := [part for part, on in plan.placement.items() if on == device])
        ]
        memory = f"{device.memory / 2**30:.1f} GiB"
        rows.append((device.name, device.description, memory, "; ".join(seats) or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print()
    for backend, reason in inventory.unavailable.items():
        print(f"No {backend} device: {reason}")
