"""A job in the pool, and the ways it can end."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pipelines.catalog.tasks import Picture, Progress, Task
from server.pool.messages import Cause

Listener = Callable[[int, Progress], None]  # with the task's place in its request


class QueueFullError(Exception):
    pass


class JobError(Exception):
    def __init__(self, cause: Cause, message: str, field: str = "") -> None:
        super().__init__(message)
        self.cause, self.field = cause, field


@dataclass(frozen=True)
class Result:
    picture: Picture
    timings: dict[str, float]


@dataclass(eq=False)
class Job:
    """It may run more than once, but its outcome is set once. Cancel the outcome to cancel it."""

    id: int
    task: Task
    outcome: asyncio.Future[Result]
    watcher: Callable[[Progress], None] | None = None
    queued_at: float = field(default_factory=time.monotonic)
    waited: float = 0.0
    crashes: int = 0

    @property
    def alone(self) -> bool:
        """After a crash nobody knows which job caused it, so each is retried by itself."""
        return self.crashes > 0

    def fail(self, cause: Cause, message: str, field: str = "") -> None:
        if not self.outcome.done():
            self.outcome.set_exception(JobError(cause, message, field))
