"""One queue in front of all the workers. Everything here runs on the event loop."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from pipelines.tasks import Task, UpscaleTask
from server.errors import QueueFullError, StartupError, TaskError
from server.metrics import Metrics
from server.pool.scheduler import WaitingTask, decide
from server.pool.supervisor import Worker
from server.pool.tasks import Listener, ModelPlan, PoolTask, TaskResult

_MOST_CRASHES = 4  # the first may be a batch-mate's fault, and the next few bad luck


@dataclass(frozen=True)
class PoolConfig:
    max_batch: int
    max_queue: int
    model_turn: float = 0.0
    idle_unload: float | None = None


class Pool:
    def __init__(self, rules: PoolConfig, metrics: Metrics) -> None:
        self.workers: list[Worker] = []
        self.queue: list[PoolTask] = []
        self.closed = False  # to new work
        self._rules, self._metrics = rules, metrics
        self._ids = itertools.count(1)
        self._settled = asyncio.Event()  # a worker has been ready, or none can start
        self._unloading: asyncio.TimerHandle | None = None
        metrics.queued.set_function(lambda: len(self.queue))
        metrics.running.set_function(lambda: sum(len(worker.jobs) for worker in self.workers))
        metrics.held = lambda: {
            (str(w.index), k): v for w in self.workers for k, v in w.memory.items()
        }
        metrics.ready_workers.set_function(lambda: len(self.ready_workers))

    @property
    def ready_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.state == "ready"]

    @property
    def takes_jobs(self) -> bool:
        return any(each.state in ("ready", "idle") or each.swapping for each in self.workers)

    def _why_none_takes(self, model_plan: ModelPlan) -> str | None:
        fitting = (w for w in self.workers if not model_plan.worker_configs[w.index].plan.problem)
        reasons = [worker.obstacle(model_plan) for worker in fitting]
        return reasons[0] if reasons and all(reasons) else None

    async def start(self, model_plan: ModelPlan) -> None:
        """Returns once one worker is ready."""
        count = len(model_plan.worker_configs)
        self.workers = [Worker(i, model_plan, self._metrics, self._changed) for i in range(count)]
        await self._settled.wait()
        if reason := self._why_none_takes(model_plan):
            raise StartupError(reason)

    async def stop(self) -> None:
        if self._unloading:
            self._unloading.cancel()
        workers, self.workers = self.workers, []
        await asyncio.gather(*(worker.stop() for worker in workers))

    @property
    def jobs(self) -> list[PoolTask]:
        return self.queue + [job for worker in self.workers for job in worker.jobs.values()]

    def require_room(self, caller: Hashable = None) -> None:
        """A full queue still takes from a caller who has less than its share, up to twice over."""
        if self.closed:
            raise TaskError("unavailable", "the server is stopping")
        if len(self.queue) >= (most := self._rules.max_queue):
            waiting = Counter(job.caller for job in self.queue)
            share = most / len({caller, *waiting})
            if waiting[caller] >= share or len(self.queue) >= 2 * most:
                raise QueueFullError

    def _in_turns(self) -> list[PoolTask]:
        """The queue, with callers taking turns. What one has running counts as turns taken."""
        taken = Counter(job.caller for worker in self.workers for job in worker.jobs.values())
        places = {}
        for job in sorted(self.queue, key=lambda job: job.id):
            if not job.outcome.done():
                places[job] = not job.alone, taken[job.caller]
                taken[job.caller] += 1
        return sorted(places, key=places.__getitem__)

    def submit(
        self,
        model_plan: ModelPlan,
        tasks: Sequence[Task],
        listener: Listener | None = None,
        any_model: bool = True,
        caller: Hashable = None,
        accepted: bool = False,
    ) -> list[PoolTask]:
        """All of a request's pictures are admitted, or none. Upscaling runs beside `any_model`."""
        if reason := self._why_none_takes(model_plan):
            raise TaskError("unavailable", f"no worker can start: {reason}")
        if not accepted:
            self.require_room(caller)
        jobs = []
        for index, task in enumerate(tasks):
            outcome = asyncio.get_running_loop().create_future()
            jobs.append(
                PoolTask(
                    next(self._ids),
                    task,
                    model_plan,
                    outcome,
                    listener and partial(listener, index),
                )
            )
            jobs[-1].any_model, jobs[-1].caller = (
                any_model and isinstance(task, UpscaleTask),
                caller,
            )
            outcome.add_done_callback(partial(self._ended, jobs[-1]))
        self.queue += jobs
        self._dispatch()
        return jobs

    def _dispatch(self) -> None:
        queue, now = self._in_turns(), time.monotonic()
        able = {
            model_plan: [worker.index for worker in self.workers if not worker.obstacle(model_plan)]
            for model_plan in {job.model_plan for job in queue}
        }
        decision = decide(
            [
                WaitingTask(j.model_plan, able[j.model_plan], j.queued_at, j.alone, j.any_model)
                for j in queue
            ],
            [worker.load for worker in self.workers],
            self._rules.max_batch,
            now,
            self._rules.model_turn,
        )
        self.queue = [job for place, job in enumerate(queue) if place not in decision.starts]
        for place, index in decision.starts.items():
            job = queue[place]
            job.waited, job.worker = now - job.queued_at, index
            self._metrics.wait_seconds.observe(job.waited)
            self.workers[index].start(job)
        for place, index in decision.swaps.items():
            self._metrics.swaps.inc()
            self.workers[index].swap(queue[place].model_plan)
        for worker in self.workers:  # a later request may try again
            worker.refused = {k: v for k, v in worker.refused.items() if k in able}
        self._unload_the_idle()

    def _unload_the_idle(self) -> None:
        if self._unloading:
            self._unloading.cancel()
        if (patience := self._rules.idle_unload) is None or self.queue:
            return
        waits = []
        for worker in self.ready_workers:
            left = patience if worker.jobs else worker.used_at + patience - time.monotonic()
            waits.append(left) if left > 0 else worker.swap(None)
        if waits:
            self._unloading = asyncio.get_running_loop().call_later(min(waits), self._dispatch)

    def _ended(self, job: PoolTask, outcome: asyncio.Future[TaskResult]) -> None:
        for worker in self.workers:
            worker.release(job)
        error = None if outcome.cancelled() else outcome.exception()
        ending = error.cause if isinstance(error, TaskError) else "done"
        self._metrics.jobs.labels("cancelled" if outcome.cancelled() else ending).inc()
        self._dispatch()

    def _changed(self, orphans: list[PoolTask]) -> None:
        for job in orphans:
            job.crashes, job.worker = job.crashes + 1, None
            if job.crashes >= _MOST_CRASHES:
                job.fail(
                    "crashed", f"the worker died {job.crashes} times while making this picture"
                )
        self.queue[:0] = orphans
        for job in self.queue:
            if reason := self._why_none_takes(job.model_plan):
                job.fail("unavailable", f"no worker can start: {reason}")
        if self.ready_workers or all(worker.error for worker in self.workers):
            self._settled.set()
        self._dispatch()
