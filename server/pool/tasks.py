"""A job in the pool, and the ways it can end."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from pipelines.specs.model import Prediction
from pipelines.tasks import EncodedImage, Progress, Task
from server.errors import Cause, TaskError
from server.ipc.messages import WorkerConfig

Listener = Callable[[int, Progress], None]  # with the task's place in its request


@dataclass(eq=False)
class ModelPlan:
    """One model, as each worker would load it. Only jobs with the same one share a worker."""

    worker_configs: list[WorkerConfig]
    prediction: Prediction | None = None  # as a worker has found it


@dataclass(frozen=True)
class TaskResult:
    picture: EncodedImage
    timings: dict[str, float]


@dataclass(eq=False)
class PoolTask:
    """It may run more than once, but its outcome is set once. Cancel the outcome to cancel it."""

    id: int
    task: Task
    model_plan: ModelPlan
    outcome: asyncio.Future[TaskResult]
    watcher: Callable[[Progress], None] | None = None
    queued_at: float = field(default_factory=time.monotonic)
    waited: float = 0.0
    crashes: int = 0
    worker: int | None = None
    any_model: bool = False
    caller: Hashable = None

    @property
    def alone(self) -> bool:
        """After a crash nobody knows which job caused it, so each is retried by itself."""
        return self.crashes > 0

    @property
    def succeeded(self) -> bool:
        return self.outcome.done() and not self.outcome.cancelled() and not self.outcome.exception()

    def fail(self, cause: Cause, message: str, field: str = "") -> None:
        if not self.outcome.done():
            self.outcome.set_exception(TaskError(cause, message, field))
