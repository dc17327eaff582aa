"""One queue in front of all the workers. Everything here runs on the event loop."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from pipelines.catalog.tasks import Task
from server.metrics import Metrics
from server.pool.jobs import Job, JobError, Listener, QueueFullError, Result
from server.pool.messages import Assignment
from server.pool.scheduling import pick_worker
from server.pool.supervisor import Worker
from server.settings import StartupError

_MOST_CRASHES = 4  # the first may be a batch-mate's fault, and the next few bad luck


class Pool:
    def __init__(self, max_batch: int, max_queue: int, metrics: Metrics) -> None:
        self.workers: list[Worker] = []
        self.queue: deque[Job] = deque()
        self._max_batch, self._max_queue, self._metrics = max_batch, max_queue, metrics
        self._ids = itertools.count(1)
        self._supervisors: list[asyncio.Task[None]] = []
        self._settled = asyncio.Event()  # a worker has been ready, or none can start
        metrics.queued.set_function(lambda: len(self.queue))
        metrics.running.set_function(lambda: sum(len(worker.jobs) for worker in self.workers))
        metrics.ready_workers.set_function(lambda: len(self.ready_workers))

    @property
    def ready_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.state == "ready"]

    @property
    def _why_none_starts(self) -> str | None:
        errors = [worker.error for worker in self.workers if worker.state != "unfit"]
        return errors[0] if errors and all(errors) else None

    async def start(self, assignments: Sequence[Assignment]) -> None:
        """Returns once one worker is ready."""
        self.workers = [Worker(assignment, self._metrics) for assignment in assignments]
        self._supervisors = [asyncio.create_task(w.supervise(self._changed)) for w in self.workers]
        await self._settled.wait()
        if reason := self._why_none_starts:
            raise StartupError(reason)

    async def stop(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    def require_room(self) -> None:
        if reason := self._why_none_starts:
            raise JobError("unavailable", f"no worker can start: {reason}")
        if len(self.queue) >= self._max_queue:
            raise QueueFullError

    def submit(
        self, tasks: Sequence[Task], listener: Listener | None = None
    ) -> list[asyncio.Future[Result]]:
        """All of a request's pictures are admitted, or none."""
        self.require_room()
        loop = asyncio.get_running_loop()
        jobs = [
            Job(next(self._ids), task, loop.create_future(), listener and partial(listener, index))
            for index, task in enumerate(tasks)
        ]
        for job in jobs:
            job.outcome.add_done_callback(partial(self._ended, job))
        self.queue += jobs
        self._dispatch()
        return [job.outcome for job in jobs]

    def _dispatch(self) -> None:
        while self.queue:
            job = self.queue[0]
            if not job.outcome.done():
                loads = [worker.load for worker in self.workers]
                index = pick_worker(loads, self._max_batch, alone=job.alone)
                if index is None:
                    return
                job.waited = time.monotonic() - job.queued_at
                self._metrics.wait_seconds.observe(job.waited)
                self.workers[index].start(job)
            self.queue.popleft()

    def _ended(self, job: Job, outcome: asyncio.Future[Result]) -> None:
        if job in self.queue:
            self.queue.remove(job)
        for worker in self.workers:
            worker.release(job)
        error = None if outcome.cancelled() else outcome.exception()
        ending = error.cause if isinstance(error, JobError) else "done"
        self._metrics.jobs.labels("cancelled" if outcome.cancelled() else ending).inc()
        self._dispatch()

    def _changed(self, orphans: list[Job]) -> None:
        for job in orphans:
            job.crashes += 1
            if job.crashes >= _MOST_CRASHES:
                job.fail(
                    "crashed", f"the worker died {job.crashes} times while making this picture"
                )
        self.queue.extendleft(reversed(orphans))
        if reason := self._why_none_starts:
            for job in self.queue:
                job.fail("unavailable", f"no worker can start: {reason}")
        if reason or self.ready_workers:
            self._settled.set()
        self._dispatch()
