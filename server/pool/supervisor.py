"""Keeps one worker process running, and tracks the jobs that it holds."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from pipelines.specs.model import Prediction
from server.ipc import messages
from server.ipc.child_process import ChildProcess
from server.metrics import Metrics
from server.pool.scheduler import WorkerLoad
from server.pool.tasks import ModelPlan, PoolTask, TaskResult
from server.worker import entrypoints

log = logging.getLogger(__name__)

_DEATHS_WHILE_LOADING = 5  # in a row, before it counts as unable to start
_LONGEST_BACKOFF = 30

State = Literal["loading", "ready", "idle", "failed", "unfit"]


class Worker:
    """Each model gets a fresh process, which is the one sure way to get all its memory back."""

    def __init__(
        self,
        index: int,
        model_plan: ModelPlan,
        metrics: Metrics,
        changed: Callable[[list[PoolTask]], None],
    ) -> None:
        """`changed` hears of each new state, with the jobs left orphaned."""
        self.index, self.model_plan, self._metrics, self._changed = (
            index,
            model_plan,
            metrics,
            changed,
        )
        self.error = self.worker_config.plan.problem  # kept through retries until it does start
        self.state: State = "unfit" if self.error else "loading"
        self.swapping = False  # it is on its first try at a model that a job asked for
        self.refused: dict[ModelPlan, str] = {}  # the models for which that try failed, and why
        self.jobs: dict[int, PoolTask] = {}
        self.child: ChildProcess | None = None
        self.restarts = 0
        self.diagnostics = messages.WorkerDiagnostics()
        self.prediction: Prediction | None = None
        self.ready_at = self.used_at = 0.0
        self._life = asyncio.create_task(self._live(None))

    @property
    def worker_config(self) -> messages.WorkerConfig:
        return self.model_plan.worker_configs[self.index]

    @property
    def load(self) -> WorkerLoad:
        ready = self.state == "ready"
        loading = self.state in ("loading", "failed") and not self.error
        reserved = any(job.alone for job in self.jobs.values())
        model = self.model_plan if ready or loading else None
        return WorkerLoad(ready, len(self.jobs), reserved, model, loading, self.ready_at)

    @property
    def memory(self) -> dict[str, int]:
        named = self.worker_config.plan.full_name
        return {
            named(name): size for name, size in self.diagnostics.memory.items() if size is not None
        }

    def obstacle(self, model_plan: ModelPlan) -> str | None:
        """Why it cannot take that model's jobs."""
        own = self.error if model_plan is self.model_plan else None
        return (
            model_plan.worker_configs[self.index].plan.problem
            or self.refused.get(model_plan)
            or own
        )

    def start(self, job: PoolTask) -> None:
        assert self.child is not None
        self.jobs[job.id] = job
        self.child.send(messages.Start(job.id, job.task, job.watcher is not None))

    def release(self, job: PoolTask) -> None:
        if job.worker == self.index:
            self.used_at = time.monotonic()
        if self.jobs.pop(job.id, None) and self.child is not None:
            self.child.send(messages.Cancel(job.id))

    def swap(self, model_plan: ModelPlan | None) -> None:
        """None unloads it."""
        assert not self.jobs
        self._life.cancel()
        self.model_plan, self.error, self.swapping = (
            model_plan or self.model_plan,
            None,
            model_plan is not None,
        )
        self.state, self.prediction = "loading" if model_plan else "idle", None
        self.diagnostics, self.child = messages.WorkerDiagnostics(), None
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
            self.diagnostics = messages.WorkerDiagnostics()
            if self.swapping and reason:
                log.error("Worker %d cannot load a model: %s", self.index, reason)
                self.state, self.swapping, self.refused[self.model_plan] = "idle", False, reason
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
            self.child = child = ChildProcess(
                entrypoints.run_worker,
                # Requests are waiting for a swap, and must not wait for a compiler too.
                replace(self.worker_config, warmup_sizes=())
                if self.swapping
                else self.worker_config,
                node=self.worker_config.plan.node,
                ray_address=self.worker_config.ray_address,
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

    async def _next_report(self, child: ChildProcess) -> object:
        patience = self.worker_config.hang_seconds if self.state == "ready" else None
        try:
            async with asyncio.timeout(patience):
                return await child.receive()
        except TimeoutError:
            log.error("Worker %d has been silent for %g s, and is replaced", self.index, patience)
            return None

    async def _listen(self, child: ChildProcess) -> str | None:
        while (report := await self._next_report(child)) is not None:
            match report:
                case messages.CannotLoad(reason):
                    return reason
                case messages.Ready(prediction):
                    self.state, self.error, self.swapping = "ready", None, False
                    self.model_plan.prediction = self.prediction = prediction
                    self.ready_at = self.used_at = time.monotonic()
                    self._changed([])
                    await asyncio.sleep(0)  # that may have swapped it, which cancels this
                case messages.WorkerDiagnostics():
                    self.diagnostics = report
                case messages.BatchStats(stage, rows, seconds):
                    self._metrics.pass_rows.labels(stage).observe(rows)
                    self._metrics.pass_seconds.labels(stage).observe(seconds)
                case messages.Finished(job_id, picture, timings):
                    if (job := self.jobs.pop(job_id, None)) and not job.outcome.done():
                        job.outcome.set_result(TaskResult(picture, {"queue": job.waited} | timings))
                case messages.Progressed(job_id, progress):
                    if (job := self.jobs.get(job_id)) and job.watcher:
                        job.watcher(progress)
                case messages.Failed(job_id, cause, message, field):
                    if job := self.jobs.pop(job_id, None):
                        job.fail(cause, message, field)
        return child.failure if self.state == "loading" else None
