"""Runs the jobs that this replica holds a lease on, and takes over those that nobody does.

A job may run twice, but the store lets it end once. A lease belongs to a run, not to a replica:
an idempotency key brings a deleted job's id back, perhaps while its old run is still here.
"""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from server.config.settings import Settings
from server.errors import QueueFullError, TaskError
from server.jobs import snapshots
from server.jobs.records import JobRecord
from server.jobs.snapshots import RECORD_BYTES, Fields, Files
from server.jobs.store.base import JobStore
from server.logs import REQUEST_ID
from server.metrics import Metrics
from server.pool.pool import Pool
from server.problems import describe_error
from server.requests import Caller, GenerationRequest, ResolvedRequest

log = logging.getLogger(__name__)
T = TypeVar("T")
Readmit = Callable[[dict[str, Any]], Awaitable[ResolvedRequest]]

TICK = 0.25  # seconds between looks at a job
_MOST_LAPSES = 5  # by then, the job may be what kills replicas
_SWEPT_AT_ONCE = 1000


class StoreError(TaskError):
    def __init__(self) -> None:
        super().__init__(
            "unavailable", "the job store cannot be reached; the server's log says why"
        )


class JobManager:
    def __init__(self, store: JobStore, pool: Pool, settings: Settings, metrics: Metrics) -> None:
        self.store, self._pool, self._settings, self._metrics = store, pool, settings, metrics
        self.held: dict[
            str, tuple[GenerationRequest, asyncio.Task[None]]
        ] = {}  # the task ends with the record
        self._leaving = False
        self._threads = ThreadPoolExecutor(4, "store")

    async def call(self, method: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, method, *arguments
            )
        except self.store.ERRORS as error:
            log.warning("The job store failed: %s", error)
            raise StoreError from error

    def _lease(self, owner: str) -> Fields:
        return {"owner": owner, "due": time.time() + self._settings.lease_seconds}

    def _ending(self, record: JobRecord, fields: Fields, files: Files) -> JobRecord:
        now, texts = time.time(), len(json.dumps(record.settings))
        size = RECORD_BYTES + texts + sum(map(len, files.values()))
        last = {"finished": now, "due": now + self._settings.job_ttl, "size": size}
        return record.model_copy(update=fields | last | {"position": None, "previews": {}})

    async def _change_own(
        self, job: str, owner: str, change: Callable[[JobRecord], JobRecord], files: Files
    ) -> bool:
        def if_own(record: JobRecord | None) -> JobRecord | None:
            return (
                change(record) if record and record.owner == owner and not record.finished else None
            )

        return await self.call(self.store.update, job, if_own, files) is not None

    async def submit(
        self, resolved: ResolvedRequest, caller: Caller, job: str = "", digest: str | None = None
    ) -> JobRecord:
        """If that id is taken, this returns the job that has it."""
        request = await asyncio.to_thread(snapshots.request_file, resolved)
        size = RECORD_BYTES + len(request) + sum(map(snapshots.most_bytes, resolved.tasks))
        used = await self.call(self.store.total_size)
        if used and used + size > self._settings.job_store_mb * 2**20:
            raise QueueFullError("the job store is full; fetch and delete finished jobs, or wait")
        run = GenerationRequest(resolved, caller, self._pool, watched=True)
        new = JobRecord(
            id=job or run.id,
            caller=caller.name,
            has_key=caller.has_key,
            digest=digest,
            count=len(run.jobs),
            settings=resolved.settings,
            size=size,
            created=run.created,
            **self._lease(run.id) | snapshots.under_way(run),
        )
        written = None
        try:
            written = await self.call(
                self.store.update, new.id, lambda old: None if old else new, {"request": request}
            )
        finally:
            if written and not self._leaving:
                self._hold(new.id, run)
            else:
                run.cancel()
        if written and self._leaving:  # the others were handed over while this was written
            await self._release({new.id: run.id})
        return written or await self.call(self.store.read, new.id) or new

    def _hold(self, job: str, run: GenerationRequest) -> None:
        def let_go(_: object) -> None:
            if self.held.get(job) == (run, attending):
                del self.held[job]
            run.cancel()

        if earlier := self.held.get(job):
            earlier[1].cancel()
        self.held[job] = run, (attending := asyncio.create_task(self._attend(job, run)))
        attending.add_done_callback(let_go)

    async def _attend(self, job: str, run: GenerationRequest) -> None:
        told, told_at = (run.started, 0.0), time.monotonic()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(run.ended.wait(), TICK)
            now, stale = (run.started, run.fraction), self._settings.lease_seconds / 3
            try:
                if run.finished or now != told or time.monotonic() > told_at + stale:
                    told, told_at = now, time.monotonic()
                    if not await self._record(job, run):
                        return
            except StoreError:
                await asyncio.sleep(1)

    async def _record(self, job: str, run: GenerationRequest) -> bool:
        """Say whether the job goes on, and is still ours."""
        if run.finished:
            fields, files = snapshots.ended(run)
            if await self._change_own(
                job, run.id, lambda old: self._ending(old, fields, files), files
            ):
                log.info(
                    "Job %s %s", job, run.state, extra={"fields": {"job": job, "state": run.state}}
                )
            return False
        fields = snapshots.under_way(run) | self._lease(run.id)
        files = snapshots.preview_files(run) if self.store.SHARED else {}
        return await self._change_own(job, run.id, lambda old: old.model_copy(update=fields), files)

    async def cancel(self, job: str) -> None:
        """Its owner finds out when it next writes."""

        def cancelled(old: JobRecord | None) -> JobRecord | None:
            return (
                self._ending(old, {"state": "cancelled"}, {}) if old and not old.finished else None
            )

        await self.call(self.store.update, job, cancelled)
        if held := self.held.get(job):
            held[0].cancel()
            await asyncio.wait([held[1]])

    async def hand_over(self) -> None:
        """Let another replica, or the next start, have the unfinished ones at once."""
        self._leaving = True
        for _, attending in self.held.values():
            attending.cancel()
        await self._release({job: run.id for job, (run, _) in self.held.items()})

    async def _release(self, owners: dict[str, str]) -> None:
        free: Fields = {"owner": None, "due": 0.0, "state": "queued", "position": None}
        with suppress(StoreError):
            for job, owner in owners.items():
                await self._change_own(job, owner, lambda old: old.model_copy(update=free), {})

    async def sweep_for_ever(self, readmit: Readmit) -> None:
        while True:
            with suppress(StoreError):
                for job in await self.call(self.store.due, time.time(), _SWEPT_AT_ONCE):
                    try:
                        await self._settle(job, readmit)
                    except ValueError:  # a later release wrote it, and will see to it
                        log.debug("Job %s cannot be read", job, exc_info=True)
            await asyncio.sleep(min(1, self._settings.lease_seconds / 3))

    def _has_room(self) -> bool:
        pool = self._pool
        return (
            pool.takes_jobs and not pool.closed and len(pool.queue) < 2 * self._settings.max_queue
        )

    async def _settle(self, job: str, readmit: Readmit) -> None:
        takes, owner = self._has_room() and job not in self.held, secrets.token_hex(12)
        record = await self.call(self.store.read, job)
        if record and record.due > time.time():  # another replica has seen to it
            return
        if record is None or record.expired:
            await self.call(self.store.delete, job)
            return

        def change(old: JobRecord | None) -> JobRecord | None:
            if old is None or old.due > time.time() or not (old.finished or takes):
                return None
            if old.finished:  # for a while, it can still say that it was here
                return self._ending(old, {"expired": True, "settings": {}}, {}).model_copy(
                    update={"size": 0}
                )
            return old.model_copy(
                update=self._lease(owner) | {"lapses": old.lapses + bool(old.owner)}
            )

        if (record := await self.call(self.store.update, job, change)) and not record.finished:
            await self._take_over(record, owner, readmit)

    async def _take_over(self, record: JobRecord, owner: str, readmit: Readmit) -> None:
        request = await self.call(self.store.file, record.id, "request")
        context = REQUEST_ID.set(record.id)
        try:
            if record.lapses >= _MOST_LAPSES:
                raise TaskError(
                    "crashed", f"the server died {record.lapses} times while it had this job"
                )
            resolved = await readmit(await asyncio.to_thread(json.loads, request or b""))
            caller = Caller(record.caller, record.has_key)
            run = GenerationRequest(resolved, caller, self._pool, watched=True, accepted=True)
            run.id = owner
            self._hold(record.id, run)
            self._metrics.takeovers.inc()
            log.info("Job %s is taken over", record.id, extra={"fields": {"taken_over": record.id}})
        except Exception as error:
            log.warning("Job %s cannot be taken over: %s", record.id, error)
            failed = {
                "state": "failed",
                "error": describe_error(error).as_dict(),
            }
            await self._change_own(record.id, owner, lambda old: self._ending(old, failed, {}), {})
        finally:
            REQUEST_ID.reset(context)
