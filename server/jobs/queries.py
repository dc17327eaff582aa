"""Answers for any job, whichever replica runs it."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException

from pipelines.tasks import Picture, Progress
from server.jobs import snapshots
from server.jobs.manager import TICK, Keeper
from server.jobs.records import Record, State
from server.requests import Caller

_PAGE = 500


def _freshest(keeper: Keeper, record: Record) -> Record:
    held = None if record.finished else keeper.held.get(record.id)
    return record.model_copy(update=snapshots.under_way(held[0])) if held else record


async def read(keeper: Keeper, job: str, caller: Caller | None = None) -> Record:
    """Addresses change, so a job that was made without a key needs only its id."""
    record = await keeper.call(keeper.store.read, job) if job.isascii() else None
    if record is None or (caller and record.has_key and record.caller != caller.name):
        raise HTTPException(404, "there is no such job")
    if record.expired:
        raise HTTPException(410, "that job has expired")
    return _freshest(keeper, record)


async def listed(
    keeper: Keeper, caller: Caller, state: State | None, offset: int, limit: int
) -> list[Record]:
    found, start = list[Record](), 0
    while len(found) < offset + limit:
        page = await keeper.call(keeper.store.owned_by, caller.name, start, _PAGE)
        fresh = (_freshest(keeper, record) for record in page if not record.expired)
        found, start = (
            found + [each for each in fresh if state in (None, each.state)],
            start + _PAGE,
        )
        if len(page) < _PAGE:
            break
    return found[offset : offset + limit]


async def image(keeper: Keeper, record: Record, index: int) -> bytes:
    if (data := await keeper.call(keeper.store.file, record.id, f"image.{index}")) is None:
        raise HTTPException(404, "there is no such job")  # it has just been deleted
    return data


async def ended(keeper: Keeper, record: Record) -> Record:
    while not record.finished:
        held = keeper.held.get(record.id)
        await (asyncio.wait([held[1]]) if held else asyncio.sleep(TICK))
        record = await read(keeper, record.id)
    return record


async def _news(
    keeper: Keeper, before: Record | None, now: Record
) -> AsyncIterator[tuple[int, Progress]]:
    for index, steps in now.steps.items():
        seen = now.previews.get(index)
        if seen and (before is None or before.previews.get(index) != seen):
            data = await keeper.call(keeper.store.file, now.id, f"preview.{index}")
            if data:
                yield index, Progress(seen.step, seen.steps, Picture(data, seen.width, seen.height))
        if before is None or before.steps.get(index) != steps:
            yield index, Progress(*steps)


async def changes(
    keeper: Keeper, record: Record, heartbeat: float
) -> AsyncIterator[tuple[int, Progress] | Record]:
    """The record itself comes first and last, and at each heartbeat."""
    yield record
    before, beat = None, time.monotonic()
    while not record.finished:
        if held := keeper.held.get(record.id):
            async for change in held[0].changes(heartbeat):
                yield change or _freshest(keeper, record)
            before = _freshest(keeper, record)
            await asyncio.wait([held[1]])
        else:
            await asyncio.sleep(TICK)
        record = await read(keeper, record.id)
        async for news in _news(keeper, before, record):
            yield news
        before = record
        if record.finished or time.monotonic() > beat + heartbeat:
            beat = time.monotonic()
            yield record
