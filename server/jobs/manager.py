"""Runs the jobs that this replica holds a lease on, and takes over those that nobody holds.

A run is one attempt at a job. A job may run twice, but the store lets it end only once. A lease
belongs to a run, not to a replica: an idempotency key can bring back the id of a deleted job while
its old run is still here.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from server.config.settings import Settings
from server.errors import QueueFullError, TaskError
from server.jobs import snapshots, transitions
from server.jobs.records import REQUEST_FILE, JobRecord
from server.jobs.snapshots import RECORD_BYTES, Fields, Files
from server.jobs.store.base import JobStore, StoreError
from server.logs import REQUEST_ID
from server.metrics import Metrics
from server.pool.pool import Pool
from server.problems import describe_error
from server.requests import Caller, GenerationRequest, ResolvedRequest, new_request_id

log = logging.getLogger(__name__)
T = TypeVar("T")
ResolveStored = Callable[[dict[str, Any]], Awaitable[ResolvedRequest]]

POLL_SECONDS = 0.25  # between looks at a job's progress
_STORE_RETRY_SECONDS = 1
_MAX_LAPSES = 5  # by then, the job itself may be what kills the replicas
_SWEEP_BATCH = 1000


class LeasedJob(NamedTuple):
    """A job that this replica is running."""

    run: GenerationRequest
    tracker: asyncio.Task[None]  # keeps the record up to date, and ends once that is final


class JobManager:
    """Submits jobs to the pool, and keeps their records in the store up to date."""

    def __init__(self, store: JobStore, pool: Pool, settings: Settings, metrics: Metrics) -> None:
        self.store = store
        self.leased: dict[str, LeasedJob] = {}  # by job id
        self._pool = pool
        self._settings = settings
        self._metrics = metrics
        self._stopping = False
        self._store_threads = ThreadPoolExecutor(4, "store")

    async def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Call a method of the store in a thread. Raise `StoreError` if it cannot be reached."""
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._store_threads, method, *arguments)
        except self.store.ERRORS as error:
            log.warning("The job store failed: %s", error)
            raise StoreError from error

    async def submit(
        self, resolved: ResolvedRequest, caller: Caller, job_id: str = "", digest: str | None = None
    ) -> JobRecord:
        """Store a job and start it. If `job_id` is taken, return the job that has it instead."""
        request_file = await asyncio.to_thread(snapshots.request_file, resolved)
        result_bytes = sum(map(snapshots.max_result_bytes, resolved.tasks))
        size = RECORD_BYTES + len(request_file) + result_bytes
        used = await self.call(self.store.total_size)
        if used and used + size > self._settings.job_store_mb * 2**20:
            raise QueueFullError("the job store is full; fetch and delete finished jobs, or wait")

        run = GenerationRequest(resolved, caller, self._pool, watched=True)
        record = JobRecord(
            id=job_id or run.id,
            caller=caller.name,
            has_key=caller.has_key,
            digest=digest,
            count=len(run.tasks),
            settings=resolved.settings,
            size=size,
            created=run.created,
            **self._running_fields(run),
        )

        def create(old: JobRecord | None) -> JobRecord | None:
            return None if old else record

        created = None
        try:
            files = {REQUEST_FILE: request_file}
            created = await self.call(self.store.update, record.id, create, files)
        finally:
            if created and not self._stopping:
                self._start_tracking(record.id, run)
            else:
                run.cancel()
        if created and self._stopping:  # `release_all` ran while this one was being written
            await self._release({record.id: run.id})
        return created or await self.call(self.store.read, record.id) or record

    async def cancel(self, job_id: str) -> None:
        """Cancel a job. If another replica runs it, that one finds out when it next writes."""

        def cancel_unfinished(old: JobRecord | None) -> JobRecord | None:
            if old is None or old.finished:
                return None
            return transitions.finished(old, {"state": "cancelled"}, {}, self._settings.job_ttl)

        await self.call(self.store.update, job_id, cancel_unfinished)
        if leased := self.leased.get(job_id):
            leased.run.cancel()
            await asyncio.wait([leased.tracker])

    async def release_all(self) -> None:
        """Give up every lease, so that another replica, or the next start, need not wait for it."""
        self._stopping = True
        for leased in self.leased.values():
            leased.tracker.cancel()
        await self._release({job_id: leased.run.id for job_id, leased in self.leased.items()})

    async def sweep_forever(self, resolve_stored: ResolveStored) -> None:
        """Expire old jobs, and take over those whose lease has run out, until cancelled."""
        while True:
            with suppress(StoreError):
                for job_id in await self.call(self.store.due, time.time(), _SWEEP_BATCH):
                    try:
                        await self._settle(job_id, resolve_stored)
                    except ValueError:  # a later release wrote it, and will sweep it
                        log.debug("Job %s cannot be read", job_id, exc_info=True)
            await asyncio.sleep(min(1, self._settings.lease_seconds / 3))

    def _running_fields(self, run: GenerationRequest) -> Fields:
        lease = transitions.lease_fields(run.id, self._settings.lease_seconds)
        return snapshots.progress_fields(run) | lease

    async def _update_if_owner(
        self, job_id: str, owner: str, change: Callable[[JobRecord], JobRecord], files: Files
    ) -> bool:
        """Change an unfinished job if `owner` still holds its lease, and return whether it did."""

        def guarded(record: JobRecord | None) -> JobRecord | None:
            if record is None or record.owner != owner or record.finished:
                return None
            return change(record)

        return await self.call(self.store.update, job_id, guarded, files) is not None

    async def _finish(self, job_id: str, owner: str, fields: Fields, files: Files) -> bool:
        def finish(record: JobRecord) -> JobRecord:
            return transitions.finished(record, fields, files, self._settings.job_ttl)

        return await self._update_if_owner(job_id, owner, finish, files)

    async def _release(self, owners: dict[str, str]) -> None:
        with suppress(StoreError):
            for job_id, owner in owners.items():
                await self._update_if_owner(job_id, owner, transitions.released, {})

    def _start_tracking(self, job_id: str, run: GenerationRequest) -> None:
        if earlier := self.leased.get(job_id):
            earlier.tracker.cancel()
        leased = LeasedJob(run, asyncio.create_task(self._track(job_id, run)))
        self.leased[job_id] = leased

        def forget(_: object) -> None:
            if self.leased.get(job_id) is leased:
                del self.leased[job_id]
            run.cancel()

        leased.tracker.add_done_callback(forget)

    async def _track(self, job_id: str, run: GenerationRequest) -> None:
        """Save a run's progress and renew its lease, until it ends or loses the lease."""
        saved_progress = (run.started, 0.0)
        saved_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(run.ended.wait(), POLL_SECONDS)
            progress = (run.started, run.fraction)
            must_renew = time.monotonic() > saved_at + self._settings.lease_seconds / 3
            try:
                if run.finished:
                    await self._save_result(job_id, run)
                    return
                if progress != saved_progress or must_renew:
                    saved_progress = progress
                    saved_at = time.monotonic()
                    if not await self._save_progress(job_id, run):
                        return
            except StoreError:
                await asyncio.sleep(_STORE_RETRY_SECONDS)

    async def _save_progress(self, job_id: str, run: GenerationRequest) -> bool:
        fields = self._running_fields(run)
        files = snapshots.preview_files(run) if self.store.SHARED else {}
        return await self._update_if_owner(
            job_id, run.id, lambda record: record.model_copy(update=fields), files
        )

    async def _save_result(self, job_id: str, run: GenerationRequest) -> None:
        fields, files = snapshots.final_state(run)
        if await self._finish(job_id, run.id, fields, files):
            log_fields = {"job": job_id, "state": run.state}
            log.info("Job %s %s", job_id, run.state, extra={"fields": log_fields})

    def _has_room(self) -> bool:
        pool = self._pool
        is_backed_up = len(pool.queue) >= 2 * self._settings.max_queue
        return pool.accepts_tasks and not pool.closed and not is_backed_up

    async def _settle(self, job_id: str, resolve_stored: ResolveStored) -> None:
        """Delete, expire or take over a job that is due."""
        can_take_over = self._has_room() and job_id not in self.leased
        record = await self.call(self.store.read, job_id)
        if record and record.due > time.time():  # another replica was faster
            return
        if record is None or record.expired:
            await self.call(self.store.delete, job_id)
            return
        owner = new_request_id()

        def claim(old: JobRecord | None) -> JobRecord | None:
            if old is None or old.due > time.time():
                return None
            if old.finished:
                return transitions.expired(old, self._settings.job_ttl)
            if can_take_over:
                return transitions.taken_over(old, owner, self._settings.lease_seconds)
            return None

        claimed = await self.call(self.store.update, job_id, claim)
        if claimed and not claimed.finished:
            await self._run_again(claimed, owner, resolve_stored)

    async def _run_again(
        self, record: JobRecord, owner: str, resolve_stored: ResolveStored
    ) -> None:
        """Start a new run of a job that `owner` has just leased, or record why it cannot run."""
        request_file = await self.call(self.store.read_file, record.id, REQUEST_FILE)
        token = REQUEST_ID.set(record.id)
        try:
            if record.lapses >= _MAX_LAPSES:
                message = f"the server died {record.lapses} times while it had this job"
                raise TaskError("crashed", message)
            stored = await asyncio.to_thread(json.loads, request_file or b"")
            resolved = await resolve_stored(stored)
            caller = Caller(record.caller, record.has_key)
            run = GenerationRequest(resolved, caller, self._pool, watched=True, accepted=True)
            run.id = owner
            self._start_tracking(record.id, run)
            self._metrics.takeovers.inc()
            log.info("Took over job %s", record.id, extra={"fields": {"taken_over": record.id}})
        except Exception as error:
            log.warning("Cannot take over job %s: %s", record.id, error)
            failure = {"state": "failed", "error": describe_error(error).as_dict()}
            await self._finish(record.id, owner, failure, {})
        finally:
            REQUEST_ID.reset(token)
