"""Continuous batching. Each lane of a device has a thread that runs the calls waiting for it."""

import math
import threading
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from devices.errors import OutOfMemoryError
from pipelines.engine.calls import ForwardCall, Outputs, Work, run_batch
from pipelines.engine.watchdog import Watchdog
from pipelines.errors import ModelError

_HOST_THREADS = 4


class EngineListener(Protocol):
    """Called from the engine's threads."""

    def on_finished(self, job: int, result: Any, timings: dict[str, float]) -> None: ...

    def on_failed(self, job: int, error: Exception) -> None: ...

    def on_batch(self, stage: str, rows: int, seconds: float) -> None: ...

    def on_fatal_error(self, error: Exception) -> None:
        """A device raised something other than out-of-memory, and cannot be trusted again."""


@dataclass(eq=False)
class _Job:
    id: int
    work: Work[Any]
    awaited: int = 0
    outputs: dict[int, Outputs] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Row:
    job: _Job
    index: int
    call: ForwardCall


class Engine:
    def __init__(self, listener: EngineListener, patience: float = math.inf) -> None:
        self._listener, self._deadlines = listener, Watchdog(patience)
        self._changed = threading.Condition()
        self._jobs: dict[int, _Job] = {}
        self._waiting: dict[str, list[_Row]] = {}  # by lane, oldest first
        self._row_limits: dict[Hashable, int] = {}  # learnt from running out of memory
        self._host = ThreadPoolExecutor(_HOST_THREADS, "host")
        self._closed = False

    def submit(self, job_id: int, work: Work[Any]) -> None:
        job, self._deadlines.moved = _Job(job_id, work), time.monotonic()
        with self._changed:
            self._jobs[job_id] = job
        self._host.submit(self._advance, job, None)

    def cancel(self, job_id: int) -> bool:
        """Forget a job, and say whether it was still there. A pass under way runs to its end."""
        with self._changed:
            job = self._jobs.pop(job_id, None)
            if job is not None:
                self._withdraw(job)
        return job is not None

    def idle_for(self) -> float:
        return 0 if self._jobs else time.monotonic() - self._deadlines.moved

    def overdue(self) -> str | None:
        return self._deadlines.overdue(bool(self._jobs))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._jobs.clear()
            self._changed.notify_all()
        self._host.shutdown(cancel_futures=True)

    def _withdraw(self, job: _Job) -> None:
        for rows in self._waiting.values():
            rows[:] = [row for row in rows if row.job is not job]

    def _advance(self, job: _Job, reply: Any) -> None:
        """Run the job's own code up to its next calls."""
        try:
            with torch.inference_mode():
                calls = (
                    job.work.throw(reply) if isinstance(reply, Exception) else job.work.send(reply)
                )
        except StopIteration as end:
            if self.cancel(job.id):
                self._listener.on_finished(job.id, end.value, job.timings)
        except Exception as error:
            if self.cancel(job.id):
                self._listener.on_failed(job.id, error)
        else:
            self._enqueue(job, calls)

    def _enqueue(self, job: _Job, calls: list[ForwardCall]) -> None:
        with self._changed:
            if job.id not in self._jobs:
                return
            if not calls:
                self._host.submit(self._advance, job, [])
                return
            job.awaited, job.outputs = len(calls), {}
            stream = calls[0].stage.stream  # one yield's calls are for one lane
            if stream not in self._waiting:
                self._waiting[stream] = []
                threading.Thread(
                    target=self._serve, args=[stream], name=stream, daemon=True
                ).start()
            self._waiting[stream] += [_Row(job, index, call) for index, call in enumerate(calls)]
            self._changed.notify_all()

    def _serve(self, stream: str) -> None:
        try:
            while batch := self._take(stream):
                self._run(stream, batch)
        except Exception as error:
            self._listener.on_fatal_error(error)

    def _take(self, stream: str) -> list[_Row]:
        """The oldest row, and as many later ones with its key as fit."""
        with self._changed:
            rows = self._waiting[stream]
            self._changed.wait_for(lambda: rows or self._closed)
            if self._closed:
                return []
            oldest = rows[0].call
            room = self._row_limits.get(oldest.key) or max(1, int(1 / oldest.batch_cost))
            if (most := oldest.stage.most_values) is not None:
                room = min(room, max(1, most // oldest.size))
            batch = [row for row in rows if row.call.key == oldest.key][:room]
            rows[:] = [row for row in rows if row not in batch]
            return batch

    def _run(self, stream: str, batch: list[_Row]) -> None:
        started = time.perf_counter()
        try:
            with self._deadlines.timing(calls := [row.call for row in batch]):
                outputs = run_batch(calls)
        except (OutOfMemoryError, ModelError) as error:  # another process opens a row's adapters
            self._shrink(stream, batch, error)
            return
        seconds, stage = time.perf_counter() - started, batch[0].call.stage.name
        self._listener.on_batch(stage, len(batch), seconds)
        for row, output in zip(batch, outputs, strict=True):
            row.job.outputs[row.index] = output
        for job in dict.fromkeys(row.job for row in batch):
            job.timings[stage] = job.timings.get(stage, 0.0) + seconds
            if len(job.outputs) == job.awaited and job.id in self._jobs:
                self._advance(job, [job.outputs[index] for index in range(job.awaited)])

    def _shrink(self, stream: str, batch: list[_Row], error: Exception) -> None:
        """Retry with half the rows. A lone row's job gets the error, and may turn to tiles."""
        with self._changed:
            if len(batch) > 1:
                self._row_limits[batch[0].call.key] = len(batch) // 2
                self._waiting[stream][:0] = [row for row in batch if row.job.id in self._jobs]
                return
            self._withdraw(batch[0].job)
            if isinstance(error, ModelError):
                self._row_limits.pop(batch[0].call.key, None)
        self._advance(batch[0].job, error)
