"""`latentd devices`: the devices, and where `latentd serve` would put each component."""

from pipelines.checkpoints.memory import gigabytes
from server.cli.tables import print_table
from server.config.settings import Settings
from server.planning.export import as_toml
from server.pool.discovery import find_devices
from server.registry.model_plans import plan_for
from server.registry.model_registry import ModelRegistry


async def list_devices(settings: Settings) -> None:
    served, inventory = ModelRegistry(settings).default.served, await find_devices(settings)
    assert served is not None
    plans = plan_for(served, inventory)
    rows = [("NAME", "DESCRIPTION", "MEMORY", "FREE", "WOULD HOLD")]
    for device in inventory.devices:
        placements = [
            f"worker {plan.index}: {', '.join(parts)}"
            for plan in plans
            if (parts := plan.components_on(device))
        ]
        free = "?" if device.free is None else gigabytes(device.free)
        rows.append(
            (
                device.name,
                device.description + " (software)" * device.software,
                gigabytes(device.memory),
                free,
                "; ".join(placements) or "-",
            )
        )
    print_table(rows)
    print()
    for backend, reason in inventory.unavailable.items():
        print(f"No {backend} device: {reason}")
    print(f"\nThe plan, as settings:\n{as_toml(plans, settings)}")


async def list_names() -> None:
    """As stable-diffusion.cpp's `--list-devices` does."""
    for device in (await find_devices()).devices:
        print(f"{device.name}\t{device.description}{' (software)' * device.software}")
