"""A request's pictures as one thing that can be watched, cancelled and kept, whoever asked."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pipelines.catalog.tasks import Drawing, Filming, Progress, Task
from server.pool.jobs import Job, QueueFullError, Recipe, Result
from server.pool.pool import Pool
from server.settings import Settings

State = Literal["queued", "running", "done", "failed", "cancelled"]

_EXPIRED_REMEMBERED = 10_000
_RECORD_BYTES = 8192  # what a kept job is counted as, beside its pictures
_NO_PIXELS = np.zeros((0, 0), np.uint8)


@dataclass(frozen=True)
class Admitted:
    tasks: list[Task]
    settings: dict[str, Any]
    recipe: Recipe


@dataclass(frozen=True)
class Caller:
    name: str  # a digest of its key, else its address
    has_key: bool


def _most_bytes(task: Task) -> int:
    width, height = task.output_size if isinstance(task, Drawing) else (task.width, task.height)
    return 4 * width * height * (task.frames if isinstance(task, Filming) else 1) + _RECORD_BYTES


def _without_pixels(task: Task) -> Task:
    if not isinstance(task, Drawing):
        return replace(task, image=_NO_PIXELS)
    empty: dict[str, Any] = dict.fromkeys(("image", "mask", "latent_source", "identity"))
    canvas = task.canvas and replace(task.canvas, image=None, mask=None)
    return replace(task, controls=(), canvas=canvas, **empty)


class Run:
    def __init__(self, admitted: Admitted, caller: Caller, pool: Pool, watched: bool) -> None:
        self.id, self.caller, self.settings = secrets.token_hex(12), caller, admitted.settings
        self.created = time.time()
        self.finished: float | None = None
        self.error: BaseException | None = None
        self.progress: dict[int, Progress] = {}  # by picture: its last step,
        self.previews: dict[int, Progress] = {}  # and its last with a preview
        self.ended = asyncio.Event()
        self._pool, self._changed = pool, asyncio.Event()
        self.jobs = pool.submit(admitted.recipe, admitted.tasks, self._hear if watched else None)
        for job in self.jobs:
            job.outcome.add_done_callback(self._job_ended)

    @property
    def results(self) -> list[tuple[Task, Result]]:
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

    def cancel(self, only: list[Job] | None = None) -> None:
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

    def _job_ended(self, outcome: asyncio.Future[Result]) -> None:
        if not outcome.cancelled() and outcome.exception():
            self.error = self.error or outcome.exception()
            self.cancel()  # one failure makes the rest pointless
        if self.finished is None and all(job.outcome.done() for job in self.jobs):
            self.finished = time.time()
            for job in self.jobs:
                job.task = _without_pixels(job.task)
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


class Runs:
    """Keeps the submitted ones, until `job_ttl` after they end."""

    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._settings = pool, settings
        self._kept: dict[str, tuple[Run, int]] = {}  # with the bytes that each is counted as
        self._expiry: dict[str, asyncio.TimerHandle] = {}
        self._expired = OrderedDict[str, None]()
        self._bytes = 0
        self._tidying: set[asyncio.Task[None]] = set()

    def start(
        self, admitted: Admitted, caller: Caller, *, watched: bool, keep: bool = False
    ) -> Run:
        size = sum(map(_most_bytes, admitted.tasks))
        if keep and self._kept and self._bytes + size > self._settings.job_store_mb * 2**20:
            raise QueueFullError("the job store is full; fetch and delete finished jobs, or wait")
        run = Run(admitted, caller, self._pool, watched)
        if keep:
            self._count(run, size)
            self._tidying.add(tidying := asyncio.create_task(self._tidy(run)))
            tidying.add_done_callback(self._tidying.remove)
        return run

    def _count(self, run: Run, size: int) -> None:
        self._bytes += size - self._kept.get(run.id, (run, 0))[1]
        self._kept[run.id] = run, size

    async def _tidy(self, run: Run) -> None:
        await run.ended.wait()
        if run.id in self._kept:
            pictures = [r.picture for _, r in run.results] + [
                p.preview for p in run.previews.values()
            ]
            texts = sum(4 * len(job.task.output.parameters) + _RECORD_BYTES for job in run.jobs)
            self._count(run, texts + sum(len(each.data) for each in pictures if each))
            later = asyncio.get_running_loop().call_later
            self._expiry[run.id] = later(self._settings.job_ttl, self._expire, run)

    def _expire(self, run: Run) -> None:
        self.forget(run)
        self._expired[run.id] = None
        if len(self._expired) > _EXPIRED_REMEMBERED:
            self._expired.popitem(last=False)

    def forget(self, run: Run) -> None:
        self._bytes -= self._kept.pop(run.id, (run, 0))[1]
        if timer := self._expiry.pop(run.id, None):
            timer.cancel()

    def has_expired(self, run_id: str) -> bool:
        return run_id in self._expired

    def find(self, run_id: str, caller: Caller) -> Run | None:
        """Addresses change, so without a key the unguessable id is enough."""
        run = self._kept.get(run_id, (None,))[0]
        return run if run and (run.caller == caller or not run.caller.has_key) else None

    def kept_for(self, caller: Caller) -> list[Run]:
        return [run for run, _ in reversed(self._kept.values()) if run.caller == caller]
