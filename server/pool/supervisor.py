"""Keeps one worker process running, and tracks the jobs that it holds."""

import asyncio
import logging
from collections.abc import Callable
from typing import Literal

from pipelines.catalog.parts import Prediction
from server import children
from server.metrics import Metrics
from server.pool import messages
from server.pool.jobs import Job, Result
from server.pool.process import Child
from server.pool.scheduling import Load

log = logging.getLogger(__name__)

_DEATHS_WHILE_LOADING = 5  # in a row, before it counts as unable to start
_LONGEST_BACKOFF = 30


class Worker:
    def __init__(self, assignment: messages.Assignment, metrics: Metrics) -> None:
        self.assignment, self._metrics = assignment, metrics
        problem = assignment.plan.problem
        self.state: Literal["loading", "ready", "failed", "unfit"] = (
            "unfit" if problem else "loading"
        )
        self.jobs: dict[int, Job] = {}
        self.child: Child | None = None
        self.restarts = 0
        self.error = problem  # why it cannot start; kept through retries until it does
        self.tuning = messages.Tuning()
        self.prediction: Prediction | None = None

    @property
    def load(self) -> Load:
        return Load(self.state == "ready", len(self.jobs), any(j.alone for j in self.jobs.values()))

    def start(self, job: Job) -> None:
        assert self.child is not None
        self.jobs[job.id] = job
        self.child.send(messages.Start(job.id, job.task, job.watcher is not None))

    def release(self, job: Job) -> None:
        if self.jobs.pop(job.id, None) and self.child is not None:
            self.child.send(messages.Cancel(job.id))

    async def supervise(self, changed: Callable[[list[Job]], None]) -> None:
        """Runs until cancelled. `changed` hears of each new state, with the jobs left orphaned."""
        failed_starts = 0
        while self.state != "unfit":
            self.state, reason = "loading", None
            try:
                self.child = child = Child(children.work, self.assignment)
            except (OSError, RuntimeError) as error:  # out of files, memory or threads
                ending = f"could not be spawned ({error})"
                failed_starts += 1
            else:
                try:
                    reason = await self._listen(child, changed)
                    failed_starts = failed_starts + 1 if self.state == "loading" else 0
                finally:
                    self.state = "failed"
                    code = await child.end() or 0
                ending = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            self.state = "failed"
            if failed_starts >= _DEATHS_WHILE_LOADING:
                reason = reason or f"the worker {ending} while loading; is there enough memory?"
            self.error = reason or self.error
            orphans, self.jobs, self.child = list(self.jobs.values()), {}, None
            changed(orphans)
            await asyncio.sleep(min(2 ** min(failed_starts, 10) / 4, _LONGEST_BACKOFF))
            log.warning(
                "Restarting worker %d: %s", self.assignment.plan.index, reason or f"it {ending}"
            )
            self.restarts += 1
            self._metrics.restarts.inc()

    async def _listen(self, child: Child, changed: Callable[[list[Job]], None]) -> str | None:
        while (report := await child.receive()) is not None:
            match report:
                case messages.CannotLoad(reason):
                    return reason
                case messages.Ready(prediction):
                    self.state, self.error, self.prediction = "ready", None, prediction
                    changed([])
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
        return None
