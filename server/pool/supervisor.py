"""Keeps one worker process running, and tracks the jobs that it holds."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from pipelines.specs.model import Prediction
from server.ipc import messages
from server.ipc.child_process import Child
from server.metrics import Metrics
from server.pool.scheduler import Load
from server.pool.tasks import Job, Recipe, Result
from server.worker import entrypoints

log = logging.getLogger(__name__)

_DEATHS_WHILE_LOADING = 5  # in a row, before it counts as unable to start
_LONGEST_BACKOFF = 30

State = Literal["loading", "ready", "idle", "failed", "unfit"]


class Worker:
    """Each model gets a fresh process, which is the one sure way to get all its memory back."""

    def __init__(
        self, index: int, recipe: Recipe, metrics: Metrics, changed: Callable[[list[Job]], None]
    ) -> None:
        """`changed` hears of each new state, with the jobs left orphaned."""
        self.index, self.recipe, self._metrics, self._changed = index, recipe, metrics, changed
        self.error = self.assignment.plan.problem  # kept through retries until it does start
        self.state: State = "unfit" if self.error else "loading"
        self.swapping = False  # it is on its first try at a model that a job asked for
        self.refused: dict[Recipe, str] = {}  # the models for which that try failed, and why
        self.jobs: dict[int, Job] = {}
        self.child: Child | None = None
        self.restarts = 0
        self.tuning = messages.Tuning()
        self.prediction: Prediction | None = None
        self.ready_at = self.used_at = 0.0
        self._life = asyncio.create_task(self._live(None))

    @property
    def assignment(self) -> messages.Assignment:
        return self.recipe.assignments[self.index]

    @property
    def load(self) -> Load:
        ready = self.state == "ready"
        loading = self.state in ("loading", "failed") and not self.error
        reserved = any(job.alone for job in self.jobs.values())
        model = self.recipe if ready or loading else None
        return Load(ready, len(self.jobs), reserved, model, loading, self.ready_at)

    @property
    def memory(self) -> dict[str, int]:
        named = self.assignment.plan.full_name
        return {named(name): size for name, size in self.tuning.memory.items() if size is not None}

    def obstacle(self, recipe: Recipe) -> str | None:
        """Why it cannot take that model's jobs."""
        own = self.error if recipe is self.recipe else None
        return recipe.assignments[self.index].plan.problem or self.refused.get(recipe) or own

    def start(self, job: Job) -> None:
        assert self.child is not None
        self.jobs[job.id] = job
        self.child.send(messages.Start(job.id, job.task, job.watcher is not None))

    def release(self, job: Job) -> None:
        if job.worker == self.index:
            self.used_at = time.monotonic()
        if self.jobs.pop(job.id, None) and self.child is not None:
            self.child.send(messages.Cancel(job.id))

    def swap(self, recipe: Recipe | None) -> None:
        """None unloads it."""
        assert not self.jobs
        self._life.cancel()
        self.recipe, self.error, self.swapping = recipe or self.recipe, None, recipe is not None
        self.state, self.prediction = "loading" if recipe else "idle", None
        self.tuning, self.child = messages.Tuning(), None
        self._life = asyncio.create_task(self._live(self._life))

    async def stop(self) -> None:
        self._life.cancel()
        await asyncio.wait([self._life])

    async def _live(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])  # its process must have gone, with its memory
        failed_starts = 0
        while self.state not in ("idle", "unfit"):
            self.state = "loading"
            reason, ending, served = await self._run_process()
            failed_starts = 0 if served else failed_starts + 1
            if self.swapping or failed_starts >= _DEATHS_WHILE_LOADING:
                reason = reason or f"the worker {ending} while loading; is there enough memory?"
            orphans, self.jobs, self.child = list(self.jobs.values()), {}, None
            self.tuning = messages.Tuning()
            if self.swapping and reason:
                log.error("Worker %d cannot load a model: %s", self.index, reason)
                self.state, self.swapping, self.refused[self.recipe] = "idle", False, reason
                self._changed([])
                return
            self.state, self.error = "failed", reason or self.error
            self._changed(orphans)
            await asyncio.sleep(min(2 ** min(failed_starts, 10) / 4, _LONGEST_BACKOFF))
            log.warning("Restarting worker %d: %s", self.index, reason or f"it {ending}")
            self.restarts += 1
            self._metrics.restarts.inc()

    async def _run_process(self) -> tuple[str | None, str, bool]:
        """Why it could not load, how it ended, and whether it had been ready."""
        try:
            self.child = child = Child(
                entrypoints.work,
                # Requests are waiting for a swap, and must not wait for a compiler too.
                replace(self.assignment, warmup_sizes=()) if self.swapping else self.assignment,
                node=self.assignment.plan.node,
                ray_address=self.assignment.ray_address,
            )
        except (OSError, RuntimeError) as error:  # out of files, memory or threads
            return None, f"could not be spawned ({error})", False
        try:
            reason = await self._listen(child)
            served, self.state = self.state == "ready", "failed"
        finally:
            code = await child.end() or 0
        return (
            reason,
            f"was killed by signal {-code}" if code < 0 else f"exited with {code}",
            served,
        )

    async def _next_report(self, child: Child) -> object:
        patience = self.assignment.hang_seconds if self.state == "ready" else None
        try:
            async with asyncio.timeout(patience):
                return await child.receive()
        except TimeoutError:
            log.error("Worker %d has been silent for %g s, and is replaced", self.index, patience)
            return None

    async def _listen(self, child: Child) -> str | None:
        while (report := await self._next_report(child)) is not None:
            match report:
                case messages.CannotLoad(reason):
                    return reason
                case messages.Ready(prediction):
                    self.state, self.error, self.swapping = "ready", None, False
                    self.recipe.prediction = self.prediction = prediction
                    self.ready_at = self.used_at = time.monotonic()
                    self._changed([])
                    await asyncio.sleep(0)  # that may have swapped it, which cancels this
                case messages.Tuning():
                    self.tuning = report
                case messages.Passed(stage, rows, seconds):
                    self._metrics.pass_rows.labels(stage).observe(rows)
                    self._metrics.pass_seconds.labels(stage).observe(seconds)
                case messages.Finished(job_id, picture, timings):
                    if (job := self.jobs.pop(job_id, None)) and not job.outcome.done():
                        job.outcome.set_result(Result(picture, {"queue": job.waited} | timings))
                case messages.Progressed(job_id, progress):
                    if (job := self.jobs.get(job_id)) and job.watcher:
                        job.watcher(progress)
                case messages.Failed(job_id, cause, message, field):
                    if job := self.jobs.pop(job_id, None):
                        job.fail(cause, message, field)
        return child.failure if self.state == "loading" else None
