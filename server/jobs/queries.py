"""Reads and watches any job, whichever replica runs it."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException

from pipelines.tasks import EncodedImage, Progress
from server.jobs import snapshots
from server.jobs.manager import POLL_SECONDS, JobManager
from server.jobs.records import JobRecord, image_name, preview_name
from server.jobs.store.base import GROUPS
from server.requests import Caller, State

_PAGE_SIZE = 500


async def read_job(manager: JobManager, job_id: str, caller: Caller | None = None) -> JobRecord:
    """Return a job's record, or raise 404 or 410.

    A job that was submitted with an API key is hidden from any other `caller`. One that was not
    needs only its id, because a client's address may change.
    """
    record = await manager.call(manager.store.read, job_id) if job_id.isascii() else None
    if record is None or (caller and record.has_key and record.caller != caller.name):
        raise HTTPException(404, "there is no such job")
    if record.expired:
        raise HTTPException(410, "that job has expired")
    return _with_live_progress(manager, record)


async def list_jobs(
    manager: JobManager, caller: Caller, state: State | None, offset: int, limit: int
) -> list[JobRecord]:
    """Return a page of the caller's jobs, newest first. A `state` of None matches all."""
    matches: list[JobRecord] = []
    groups = [group for group in GROUPS if group != "expired"]
    if state:
        groups = [state if state in GROUPS else "unfinished"]
    start = 0
    while len(matches) < offset + limit:
        page = await manager.call(
            manager.store.list_by_caller, caller.name, start, _PAGE_SIZE, groups
        )
        for stored in page:
            record = _with_live_progress(manager, stored)
            if not record.expired and state in (None, record.state):
                matches.append(record)
        if len(page) < _PAGE_SIZE:
            break
        start += _PAGE_SIZE
    return matches[offset : offset + limit]


async def read_image(manager: JobManager, record: JobRecord, index: int) -> bytes:
    """Return one image file of a finished job."""
    data = await manager.call(manager.store.read_file, record.id, image_name(index))
    if data is None:  # the job has just been deleted
        raise HTTPException(404, "there is no such job")
    return data


async def read_images(manager: JobManager, record: JobRecord) -> list[bytes]:
    """Return all of a job's image files, of which there are none until it is done."""
    return [await read_image(manager, record, index) for index in range(len(record.images))]


async def wait_for_job(manager: JobManager, record: JobRecord) -> JobRecord:
    """Wait until a job ends, and return its final record."""
    while not record.finished:
        if leased := manager.leased.get(record.id):
            await asyncio.wait([leased.tracker])
        else:
            await asyncio.sleep(POLL_SECONDS)
        record = await read_job(manager, record.id)
    return record


async def watch_job(
    manager: JobManager, record: JobRecord, heartbeat: float
) -> AsyncIterator[tuple[int, Progress] | JobRecord]:
    """Yield each image's index and progress until a job ends.

    The record itself is yielded first, last, and every `heartbeat` seconds. A job that runs here
    is followed directly, and any other by polling the store.
    """
    yield record
    previous = None
    last_heartbeat = time.monotonic()
    while not record.finished:
        if leased := manager.leased.get(record.id):
            async for change in leased.run.changes(heartbeat):
                yield change or _with_live_progress(manager, record)
            previous = _with_live_progress(manager, record)
            await asyncio.wait([leased.tracker])
        else:
            await asyncio.sleep(POLL_SECONDS)
        record = await read_job(manager, record.id)
        async for change in _progress_since(manager, previous, record):
            yield change
        previous = record
        if record.finished or time.monotonic() > last_heartbeat + heartbeat:
            last_heartbeat = time.monotonic()
            yield record


def _with_live_progress(manager: JobManager, record: JobRecord) -> JobRecord:
    """Update a record from its run, if that is on this replica. The stored one lags behind."""
    leased = manager.leased.get(record.id)
    if record.finished or leased is None:
        return record
    return record.model_copy(update=snapshots.progress_fields(leased.run))


async def _progress_since(
    manager: JobManager, previous: JobRecord | None, current: JobRecord
) -> AsyncIterator[tuple[int, Progress]]:
    """Yield the previews and steps that differ between two readings of a record."""
    old_previews = previous.previews if previous else {}
    old_steps = previous.steps if previous else {}
    for index, (step, steps) in current.steps.items():
        preview = current.previews.get(index)
        if preview and preview != old_previews.get(index):
            data = await manager.call(manager.store.read_file, current.id, preview_name(index))
            if data:
                image = EncodedImage(data, preview.width, preview.height)
                yield index, Progress(preview.step, preview.steps, image)
        if (step, steps) != old_steps.get(index):
            yield index, Progress(step, steps)
