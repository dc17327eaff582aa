"""A request's pictures as one thing that can be watched and cancelled, whichever dialect asked."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pipelines.request.params import MediaRequest
from pipelines.tasks import Progress, Task
from server.pool.pool import Pool
from server.pool.tasks import ModelPlan, PoolTask, TaskResult

State = Literal["queued", "running", "done", "failed", "cancelled"]


@dataclass(frozen=True)
class ResolvedRequest:
    tasks: list[Task]
    settings: dict[str, Any]
    model_plan: ModelPlan
    request: MediaRequest
    labelled: bool = True  # its pictures carry their parameters

    def unlabelled(self) -> "ResolvedRequest":
        tasks = [replace(task, output=replace(task.output, parameters="")) for task in self.tasks]
        return replace(self, tasks=tasks, labelled=False)


@dataclass(frozen=True)
class Caller:
    name: str  # a digest of its key, else its address
    has_key: bool


LOCAL_CALLER = Caller("local", has_key=False)


class GenerationRequest:
    def __init__(
        self,
        resolved: ResolvedRequest,
        caller: Caller,
        pool: Pool,
        watched: bool,
        accepted: bool = False,
    ) -> None:
        """One that another replica has `accepted` is not refused for a full queue."""
        self.id, self.caller, self.settings = secrets.token_hex(12), caller, resolved.settings
        self.created = time.time()
        self.finished: float | None = None
        self.error: BaseException | None = None
        self.progress: dict[int, Progress] = {}  # by picture: its last step,
        self.previews: dict[int, Progress] = {}  # and its last with a preview
        self.ended = asyncio.Event()
        self._pool, self._changed = pool, asyncio.Event()
        self.jobs = pool.submit(
            resolved.model_plan,
            resolved.tasks,
            self._hear if watched else None,
            caller=caller.name,
            accepted=accepted,
        )
        for job in self.jobs:
            job.outcome.add_done_callback(self._job_ended)

    @property
    def results(self) -> list[tuple[Task, TaskResult]]:
        """Of the pictures that were finished."""
        return [(job.task, job.outcome.result()) for job in self.jobs if job.succeeded]

    @property
    def started(self) -> float | None:
        waits = [job.waited for job in self.jobs if job.worker is not None]
        return self.created + min(waits) if waits else None

    @property
    def state(self) -> State:
        if self.finished is None:
            return "running" if self.started else "queued"
        return (
            "failed"
            if self.error
            else "done"
            if len(self.results) == len(self.jobs)
            else "cancelled"
        )

    @property
    def position(self) -> int | None:
        """From 1, in pictures, while none of its own has started."""
        places = (i for i, job in enumerate(self._pool.queue, 1) if job in self.jobs)
        return next(places, None) if self.state == "queued" else None

    @property
    def fraction(self) -> float:
        going = (
            p.step / p.steps for i, p in self.progress.items() if not self.jobs[i].outcome.done()
        )
        return (len(self.results) + sum(going)) / len(self.jobs)

    @property
    def timings(self) -> dict[str, float]:
        """In all, and the slowest picture's for each stage."""
        timings = {"total": (self.finished or self.created) - self.created}
        for _, result in self.results:
            timings |= {k: max(seconds, timings.get(k, 0)) for k, seconds in result.timings.items()}
        return {stage: round(seconds, 4) for stage, seconds in timings.items()}

    def cancel(self, only: list[PoolTask] | None = None) -> None:
        for job in self.jobs if only is None else only:
            job.outcome.cancel()

    def _tell(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _hear(self, index: int, progress: Progress) -> None:
        self.progress[index] = replace(progress, preview=None)
        if progress.preview:
            self.previews[index] = progress
        self._tell()

    def _job_ended(self, outcome: asyncio.Future[TaskResult]) -> None:
        if not outcome.cancelled() and outcome.exception():
            self.error = self.error or outcome.exception()
            self.cancel()  # one failure makes the rest pointless
        if self.finished is None and all(job.outcome.done() for job in self.jobs):
            self.finished = time.time()
            self.ended.set()
            self._tell()

    async def changes(self, heartbeat: float) -> AsyncIterator[tuple[int, Progress] | None]:
        """Until it ends. A slow reader gets only the latest; None means that nothing happened."""
        seen: dict[tuple[int, bool], Progress] = {}
        while True:
            changed, last = self._changed, self.finished is not None
            for index in list(self.progress):
                for each in filter(None, (self.previews.get(index), self.progress[index])):
                    if seen.get(key := (index, each.preview is not None)) is not each:
                        seen[key] = each
                        yield index, each
            if last:
                return
            try:
                await asyncio.wait_for(changed.wait(), heartbeat)
            except TimeoutError:
                yield None
