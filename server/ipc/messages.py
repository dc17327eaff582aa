"""Everything that crosses a worker's pipe. Plain data only."""

from dataclasses import dataclass, field

from devices.device import LoraMode, PrecisionName
from pipelines.checkpoints.file_index import Fingerprints
from pipelines.specs.model import ModelSpec, Prediction, UpscalerSpec
from pipelines.tasks import CacheLimits, EncodedImage, Progress, Task
from server.errors import Cause
from server.logs import Logs
from server.planning.planner import WorkerPlan


@dataclass(frozen=True)
class WorkerConfig:
    plan: WorkerPlan
    model: ModelSpec
    fingerprints: Fingerprints
    upscaler: UpscalerSpec | None
    precision: PrecisionName
    tuned: bool
    lora_mode: LoraMode
    caches: CacheLimits
    max_native_size: int | None
    logs: Logs
    hang_seconds: float
    ray_address: str | None
    max_batch: int
    low_memory: bool
    warmup_sizes: tuple[tuple[int, int], ...] | None  # None is the model's default size


@dataclass(frozen=True)
class Start:
    job: int
    task: Task
    watched: bool = False


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True)
class Ready:
    prediction: Prediction | None


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class CannotLoad:
    reason: str


@dataclass(frozen=True)
class WorkerDiagnostics:
    kernels: dict[str, dict[str, str]] = field(default_factory=dict)  # by device
    precision: dict[str, dict[str, str]] = field(default_factory=dict)  # likewise
    stages: dict[str, dict[str, str]] = field(default_factory=dict)
    fallbacks: dict[str, dict[str, int]] = field(default_factory=dict)  # by back end
    memory: dict[str, int | None] = field(default_factory=dict)  # by device

    def __or__(self, other: "WorkerDiagnostics") -> "WorkerDiagnostics":
        return WorkerDiagnostics(
            **{name: own | vars(other)[name] for name, own in vars(self).items()}
        )


@dataclass(frozen=True)
class BatchStats:
    stage: str
    rows: int
    seconds: float


@dataclass(frozen=True)
class Progressed:
    job: int
    progress: Progress


@dataclass(frozen=True)
class Finished:
    job: int
    picture: EncodedImage
    timings: dict[str, float]


@dataclass(frozen=True)
class Failed:
    job: int
    cause: Cause
    message: str
    field: str = ""  # of the request, for bad input


Report = (
    Ready | Heartbeat | CannotLoad | WorkerDiagnostics | BatchStats | Progressed | Finished | Failed
)
