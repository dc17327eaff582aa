"""Everything that crosses a worker's pipe. Plain data only."""

from dataclasses import dataclass
from typing import Literal

from devices.device import PrecisionName
from pipelines.catalog.parts import Model, Prediction, Upscaler
from pipelines.catalog.tasks import Picture, Task
from server.pool.plans import WorkerPlan

Cause = Literal["not_finite", "out_of_memory", "internal", "crashed", "unavailable"]


@dataclass(frozen=True)
class Assignment:
    plan: WorkerPlan
    model: Model
    upscaler: Upscaler | None
    precision: PrecisionName
    tuned: bool
    max_native_size: int | None
    log_level: str


@dataclass(frozen=True)
class Start:
    job: int
    task: Task


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True)
class Ready:
    prediction: Prediction | None


@dataclass(frozen=True)
class CannotLoad:
    reason: str


@dataclass(frozen=True)
class Tuning:
    """By device: the state of each kernel, and the number formats in use."""

    kernels: dict[str, dict[str, str]]
    precision: dict[str, dict[str, str]]


@dataclass(frozen=True)
class Passed:
    stage: str
    rows: int
    seconds: float


@dataclass(frozen=True)
class Finished:
    job: int
    picture: Picture
    timings: dict[str, float]


@dataclass(frozen=True)
class Failed:
    job: int
    cause: Cause
    message: str


Order = Start | Cancel
Report = Ready | CannotLoad | Tuning | Passed | Finished | Failed
