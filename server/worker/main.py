"""A worker process: one pipeline and its engine, at the far end of a pipe."""

import gc
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from multiprocessing.connection import Connection
from operator import or_
from queue import SimpleQueue

from devices import host
from devices.errors import OutOfMemoryError
from pipelines.checkpoints.file_index import changed
from pipelines.engine.engine import Engine
from pipelines.engine.remote import RemoteDevice
from pipelines.errors import AdapterError, ModelError, NotFiniteError, one_line
from pipelines.generate.dispatch import run_task
from pipelines.generate.warmup import default_size, warm_up
from pipelines.loading.pipeline import Pipeline
from pipelines.tasks import EncodedImage, Progress
from server.errors import Cause
from server.ipc import messages
from server.ipc.messages import Report, WorkerConfig
from server.worker.loading import open_pipeline
from server.worker.remote_stages import RemoteStageClient

log = logging.getLogger(__name__)


class _Reporter:
    """Sends from a thread of its own, so that a large picture never holds up a device."""

    def __init__(
        self, pipe: Connection, find_tuning: Callable[[], messages.WorkerDiagnostics]
    ) -> None:
        self.outbox: SimpleQueue[Report] = SimpleQueue()
        self._find_tuning = find_tuning
        self._tuning: messages.WorkerDiagnostics | None = None
        self._reported_at = 0.0
        threading.Thread(target=self._send, args=[pipe], daemon=True).start()

    def _send(self, pipe: Connection) -> None:
        try:
            while True:
                pipe.send(self.outbox.get())
        finally:
            os._exit(1)  # a worker that cannot report would hold its jobs for ever

    def report_tuning(self) -> None:
        diagnostics, self._reported_at = self._find_tuning(), time.monotonic()
        if diagnostics != self._tuning:
            self._tuning = diagnostics
            self.outbox.put(diagnostics)

    def progressed(self, job: int, progress: Progress) -> None:
        self.outbox.put(messages.Progressed(job, progress))

    def on_finished(self, job: int, result: EncodedImage, timings: dict[str, float]) -> None:
        self.report_tuning()
        self.outbox.put(messages.Finished(job, result, timings))

    def on_failed(self, job: int, error: Exception) -> None:
        if isinstance(error, AdapterError):
            self.outbox.put(messages.Failed(job, "bad_input", one_line(error), error.field))
            return
        cause: Cause = "internal"
        if isinstance(error, NotFiniteError):
            cause = "not_finite"
        elif isinstance(error, OutOfMemoryError | MemoryError):
            cause = "out_of_memory"
        log.error("Job %d failed: %s", job, error, exc_info=error if cause == "internal" else None)
        self.outbox.put(messages.Failed(job, cause, one_line(error)))

    def on_batch(self, stage: str, rows: int, seconds: float) -> None:
        self.outbox.put(messages.BatchStats(stage, rows, seconds))
        if time.monotonic() > self._reported_at + 1:
            self.report_tuning()

    def on_fatal_error(self, error: Exception) -> None:
        log.error("A device failed, so this worker ends", exc_info=error)
        os._exit(1)


def _warm_up(pipeline: Pipeline, worker_config: WorkerConfig) -> None:
    """A processor gains nothing from it, and would take long, so it does none unasked."""
    placements, sizes = worker_config.plan.placements, worker_config.warmup_sizes
    drawing = (device for name in ("diffusion", "vae") for device in placements[name].devices)
    on_cards = not any(device.name == "cpu" or device.software for device in drawing)
    if (sizes or on_cards) and not worker_config.model.family.video:
        compiling = sizes != ()
        pictures = worker_config.max_batch if compiling else 1
        warm_up(pipeline, sizes or [default_size(pipeline)], pictures, compiling=compiling)


def _load(worker_config: WorkerConfig) -> tuple[Pipeline, Callable[[], messages.WorkerDiagnostics]]:
    plan = worker_config.plan
    if not plan.node and (
        path := changed(worker_config.fingerprints)
    ):  # its tensors may have moved
        raise ModelError(f"{path.name} has changed or gone since its header was read")
    guests = [RemoteStageClient(worker_config, device) for device in plan.apart]
    opened = open_pipeline(
        worker_config, {g.device: RemoteDevice(g.device.name, g.send) for g in guests}
    )
    _warm_up(opened.pipeline, worker_config)
    return opened.pipeline, lambda: reduce(
        or_, (g.diagnostics for g in guests), opened.diagnostics()
    )


def _watch(engine: Engine, reporter: _Reporter, worker_config: WorkerConfig) -> None:
    """If this thread cannot run either, the front notices the silence."""
    was_idle = False
    while not (reason := engine.overdue()):
        reporter.outbox.put(messages.Heartbeat())
        if (idle := engine.idle_for() > 1) and not was_idle:
            host.return_freed_memory()
        was_idle = idle
        time.sleep(min(1, worker_config.hang_seconds / 4))
    log.error("This worker ends, because %s", reason)
    os._exit(1)


def serve(pipe: Connection, worker_config: WorkerConfig) -> None:
    try:
        pipeline, find_tuning = _load(worker_config)
    except Exception as error:
        log.debug("Loading failed", exc_info=True)
        context = (
            "" if isinstance(error, ModelError) else f"cannot load {worker_config.model.name}: "
        )
        pipe.send(messages.CannotLoad(context + one_line(error)))
        return
    # The libraries' million objects would make full collections slow, and so rare.
    gc.collect()
    gc.freeze()
    gc.set_threshold(2000)
    reporter = _Reporter(pipe, find_tuning)
    engine = Engine(reporter, worker_config.hang_seconds)
    threading.Thread(target=_watch, args=[engine, reporter, worker_config], daemon=True).start()
    reporter.report_tuning()
    reporter.outbox.put(messages.Ready(pipeline.model.prediction))
    with suppress(EOFError, OSError):
        while True:
            match pipe.recv():
                case messages.Start(job, task, watched):
                    report = partial(reporter.progressed, job) if watched else None
                    engine.submit(job, run_task(pipeline, task, report))
                case messages.Cancel(job):
                    engine.cancel(job)
    os._exit(0)
