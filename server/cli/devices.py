"""`latentd devices`: the devices, and where `latentd serve` would put each component."""

from devices.device import Device
from pipelines.checkpoints.memory import gigabytes
from server.cli.tables import print_table
from server.config.settings import Settings
from server.planning.export import as_toml
from server.planning.worker_plan import WorkerPlan
from server.pool.discovery import find_devices
from server.registry.model_plans import plan_for
from server.registry.model_registry import ModelRegistry

_HEADINGS = ("NAME", "DESCRIPTION", "MEMORY", "FREE", "WOULD HOLD")


def _description(device: Device) -> str:
    return f"{device.description} (software)" if device.software else device.description


def _row(device: Device, plans: list[WorkerPlan]) -> tuple[str, ...]:
    placements = [
        f"worker {plan.index}: {', '.join(components)}"
        for plan in plans
        if (components := plan.components_on(device))
    ]
    free = "?" if device.free is None else gigabytes(device.free)
    would_hold = "; ".join(placements) or "-"
    return device.name, _description(device), gigabytes(device.memory), free, would_hold


async def list_devices(settings: Settings) -> None:
    """Print the devices, why the other back ends have none, and the default model's plan."""
    served = ModelRegistry(settings).default.served
    assert served is not None
    inventory = await find_devices(settings)
    plans = plan_for(served, inventory)
    print_table([_HEADINGS, *(_row(device, plans) for device in inventory.devices)])
    print()
    for backend, reason in inventory.unavailable.items():
        print(f"No {backend} device: {reason}")
    print(f"\nThe plan, as settings:\n{as_toml(plans, settings)}")


async def list_names() -> None:
    """Print each device's name and description, as stable-diffusion.cpp's `--list-devices` does."""
    inventory = await find_devices()
    for device in inventory.devices:
        print(f"{device.name}\t{_description(device)}")
