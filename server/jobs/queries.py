"""Answers for any job, whichever replica runs it."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException

from pipelines.tasks import EncodedImage, Progress
from server.jobs import snapshots
from server.jobs.manager import TICK, JobManager
from server.jobs.records import JobRecord
from server.requests import Caller, State

_PAGE = 500


def _freshest(job_manager: JobManager, record: JobRecord) -> JobRecord:
    held = None if record.finished else job_manager.held.get(record.id)
    return record.model_copy(update=snapshots.under_way(held[0])) if held else record


async def read(job_manager: JobManager, job: str, caller: Caller | None = None) -> JobRecord:
    """Addresses change, so a job that was made without a key needs only its id."""
    record = await job_manager.call(job_manager.store.read, job) if job.isascii() else None
    if record is None or (caller and record.has_key and record.caller != caller.name):
        raise HTTPException(404, "there is no such job")
    if record.expired:
        raise HTTPException(410, "that job has expired")
    return _freshest(job_manager, record)


async def listed(
    job_manager: JobManager, caller: Caller, state: State | None, offset: int, limit: int
) -> list[JobRecord]:
    found, start = list[JobRecord](), 0
    while len(found) < offset + limit:
        page = await job_manager.call(job_manager.store.owned_by, caller.name, start, _PAGE)
        fresh = (_freshest(job_manager, record) for record in page if not record.expired)
        found, start = (
            found + [each for each in fresh if state in (None, each.state)],
            start + _PAGE,
        )
        if len(page) < _PAGE:
            break
    return found[offset : offset + limit]


async def image(job_manager: JobManager, record: JobRecord, index: int) -> bytes:
    if (
        data := await job_manager.call(job_manager.store.file, record.id, f"image.{index}")
    ) is None:
        raise HTTPException(404, "there is no such job")  # it has just been deleted
    return data


async def ended(job_manager: JobManager, record: JobRecord) -> JobRecord:
    while not record.finished:
        held = job_manager.held.get(record.id)
        await (asyncio.wait([held[1]]) if held else asyncio.sleep(TICK))
        record = await read(job_manager, record.id)
    return record


async def _news(
    job_manager: JobManager, before: JobRecord | None, now: JobRecord
) -> AsyncIterator[tuple[int, Progress]]:
    for index, steps in now.steps.items():
        seen = now.previews.get(index)
        if seen and (before is None or before.previews.get(index) != seen):
            data = await job_manager.call(job_manager.store.file, now.id, f"preview.{index}")
            if data:
                yield (
                    index,
                    Progress(seen.step, seen.steps, EncodedImage(data, seen.width, seen.height)),
                )
        if before is None or before.steps.get(index) != steps:
            yield index, Progress(*steps)


async def changes(
    job_manager: JobManager, record: JobRecord, heartbeat: float
) -> AsyncIterator[tuple[int, Progress] | JobRecord]:
    """The record itself comes first and last, and at each heartbeat."""
    yield record
    before, beat = None, time.monotonic()
    while not record.finished:
        if held := job_manager.held.get(record.id):
            async for change in held[0].changes(heartbeat):
                yield change or _freshest(job_manager, record)
            before = _freshest(job_manager, record)
            await asyncio.wait([held[1]])
        else:
            await asyncio.sleep(TICK)
        record = await read(job_manager, record.id)
        async for news in _news(job_manager, before, record):
            yield news
        before = record
        if record.finished or time.monotonic() > beat + heartbeat:
            beat = time.monotonic()
            yield record
