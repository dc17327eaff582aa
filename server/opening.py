"""Opens the devices of one process, and loads the components that sit on them."""

from collections.abc import Mapping
from dataclasses import dataclass

from devices import fallbacks
from devices.device import Device
from devices.placing import Site
from devices.runner import Runner
from devices.runtime import Runtime
from pipelines.elsewhere import Elsewhere
from pipelines.pipeline import Pipeline, load_pipeline
from server.pool.messages import Assignment, Tuning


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
            device,
            assignment.precision,
            plan.memory_shares[device.name],
            assignment.tuned,
            plan.spare[device.name],
            assignment.lora_mode,
        )
        for device in plan.devices
        if device not in elsewhere
    }
    sites = {
        component: elsewhere.get(seat.devices[0])
        or [
            Site(runtimes[device.name], seat.home, kept, share, seat.switches)
            for device, kept, share in zip(seat.devices, seat.kept, seat.shares, strict=True)
        ]
        for component, seat in plan.seats.items()
    }
    pipeline = load_pipeline(
        assignment.model, sites, assignment.upscaler, assignment.max_native_size, assignment.caches
    )
    return Opened(pipeline, runtimes)
