"""Opens the devices of one process, and loads the components that sit on them."""

from collections.abc import Mapping
from dataclasses import dataclass

from devices.backends import fallbacks
from devices.device import Device
from devices.placement import DeviceAssignment
from devices.runner import ModelRunner
from devices.runtime import Runtime
from pipelines.engine.remote import RemoteDevice
from pipelines.loading.pipeline import Pipeline, load_pipeline
from server.ipc.messages import WorkerConfig, WorkerDiagnostics


@dataclass(frozen=True)
class LoadedPipeline:
    pipeline: Pipeline
    runtimes: dict[str, Runtime]

    def diagnostics(self) -> WorkerDiagnostics:
        stages = self.pipeline.stages.items()
        return WorkerDiagnostics(
            {name: dict(runtime.kernels) for name, runtime in self.runtimes.items()},
            {name: runtime.policy.describe() for name, runtime in self.runtimes.items()},
            {
                name: stage.run.describe()
                for name, stage in stages
                if isinstance(stage.run, ModelRunner)
            },
            fallbacks.counted(),
            {name: each.backend.held_memory(each.device) for name, each in self.runtimes.items()},
        )


def open_pipeline(
    worker_config: WorkerConfig, elsewhere: Mapping[Device, RemoteDevice]
) -> LoadedPipeline:
    plan = worker_config.plan
    runtimes = {
        device.name: Runtime(
            device.seen_from(device.node),
            worker_config.precision,
            plan.memory_shares[device.name],
            worker_config.tuned,
            plan.spare[device.name],
            worker_config.lora_mode,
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
            DeviceAssignment(
                runtimes[device.name],
                seat.residency,
                kept,
                share,
                seat.switches,
                room(device),
                roomy=2 * plan.spare[device.name] > plan.working[device.name],
            )
            for device, kept, share in zip(seat.devices, seat.kept, seat.shares, strict=True)
        ]
        for component, seat in plan.placements.items()
    }
    pipeline = load_pipeline(
        worker_config.model,
        sites,
        worker_config.upscaler,
        worker_config.max_native_size,
        worker_config.caches,
    )
    return LoadedPipeline(pipeline, runtimes)
