"""Opens the devices of one process, and loads the components that sit on them."""

from collections.abc import Mapping
from dataclasses import dataclass

from devices.backends import fallbacks
from devices.device import Device
from devices.placement import Site
from devices.runner import Runner
from devices.runtime import Runtime
from pipelines.engine.remote import Elsewhere
from pipelines.loading.pipeline import Pipeline, load_pipeline
from server.ipc.messages import Assignment, Tuning


@dataclass(frozen=True)
class Opened:
    pipeline: Pipeline
    runtimes: dict[str, Runtime]

    def tuning(self) -> Tuning:
        stages = self.pipeline.stages.items()
        return Tuning(
            {name: dict(runtime.kernels) for name, runtime in self.runtimes.items()},
            {name: runtime.policy.describe() for name, runtime in self.runtimes.items()},
            {name: stage.run.describe() for name, stage in stages if isinstance(stage.run, Runner)},
            fallbacks.counted(),
            {name: each.backend.held_memory(each.device) for name, each in self.runtimes.items()},
        )


def open_pipeline(assignment: Assignment, elsewhere: Mapping[Device, Elsewhere]) -> Opened:
    plan = assignment.plan
    runtimes = {
        device.name: Runtime(
            device.seen_from(device.node),
            assignment.precision,
            plan.memory_shares[device.name],
            assignment.tuned,
            plan.spare[device.name],
            assignment.lora_mode,
        )
        for device in plan.devices
        if device not in elsewhere
    }

    def room(device: Device) -> int | None:
        """A card raises an error when it is full. The kernel kills a process instead."""
        for_weights = plan.spare[device.name] - runtimes[device.name].spare
        return plan.working[device.name] - for_weights if device.backend == "cpu" else None

    sites = {
        component: elsewhere.get(seat.devices[0])
        or [
            Site(
                runtimes[device.name],
                seat.home,
                kept,
                share,
                seat.switches,
                room(device),
                roomy=2 * plan.spare[device.name] > plan.working[device.name],
            )
            for device, kept, share in zip(seat.devices, seat.kept, seat.shares, strict=True)
        ]
        for component, seat in plan.seats.items()
    }
    pipeline = load_pipeline(
        assignment.model, sites, assignment.upscaler, assignment.max_native_size, assignment.caches
    )
    return Opened(pipeline, runtimes)
