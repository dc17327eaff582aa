"""Stands in for a component that another process holds. Adapters travel by name, not by value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from devices.layers.lora import LoraPatches
from devices.placement import DeviceAssignment
from pipelines.engine.calls import Outputs, Stage
from pipelines.tasks import NamedFile


@dataclass(frozen=True)
class RemoteCall:
    """One pass of a stage. Without inputs, it only loads the stage's file."""

    stage: str
    file: NamedFile | None
    inputs: dict[str, Any] | None = None
    adapters: list[list[tuple[Any, float]]] = field(default_factory=list)  # each row's sources


@dataclass(frozen=True)
class RemoteDevice:
    device: str
    send: Callable[[RemoteCall], Outputs]

    def stage(self, name: str, masks_text: bool, file: NamedFile | None = None) -> Stage:
        def run(patches: Sequence[LoraPatches] = (), **inputs: Any) -> Outputs:
            adapters = [[(patch.source, strength) for patch, strength in row] for row in patches]
            return self.send(RemoteCall(name, file, inputs, adapters))

        if file:
            self.send(RemoteCall(name, file))  # a bad file must fail its job, not a later pass
        return Stage(name, self.device, run, masks_text)


ComponentDevices = Mapping[str, Sequence[DeviceAssignment] | RemoteDevice]  # by component
