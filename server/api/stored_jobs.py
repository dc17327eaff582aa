"""Submits and finds a caller's jobs, for the native job routes and stable-diffusion.cpp's."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request

from pipelines.errors import BadInputError
from server.api.handling import caller_of, log_prompt, require_room, service_of, while_connected
from server.api.limits import hold_reply
from server.api.parsing import read_fields
from server.errors import QueueFullError
from server.jobs import queries
from server.jobs.manager import JobManager
from server.jobs.records import JobRecord
from server.requests import Caller, ResolvedRequest


async def submit_job(
    request: Request, resolve_fields: Callable[[dict[str, Any]], Awaitable[ResolvedRequest]]
) -> JobRecord:
    """Submit the request's body as a job, or return the job that its `Idempotency-Key` has."""
    manager = service_of(request).job_manager
    caller = caller_of(request)
    key = request.headers.get("idempotency-key")
    job_id = _idempotent_job_id(caller, key) if key else ""

    record = await manager.call(manager.store.read, job_id) if key else None
    if record is None:
        require_room(request)
    fields = await read_fields(request)
    digest = await asyncio.to_thread(_digest, fields) if key else None
    if record is None:
        resolved = await while_connected(request, resolve_fields(fields))
        log_prompt(request, resolved)
        record = await manager.submit(resolved, caller, job_id, digest)

    if record.digest != digest:
        raise BadInputError("Idempotency-Key", "has been used for another request")
    if record.expired:
        return await queries.read_job(manager, record.id)  # which answers 410
    return record


async def find_job(request: Request, job_id: str) -> tuple[JobManager, JobRecord]:
    """Return the job manager and the caller's job, or raise 404 or 410."""
    manager = service_of(request).job_manager
    return manager, await queries.read_job(manager, job_id, caller_of(request))


async def hold_results(request: Request, record: JobRecord, images: int | None = None) -> None:
    """Wait for room to send a finished job's results, or only so many `images` of them.

    After `client_timeout` this raises `QueueFullError`. The client can ask for them again.
    """
    if record.state != "done":
        return
    try:
        async with asyncio.timeout(service_of(request).settings.client_timeout):
            await hold_reply(request, record.size * (images or record.count) // record.count)
    except TimeoutError:
        message = "too many results are being sent (max_total_reply_mb); try again shortly"
        raise QueueFullError(message) from None


def _idempotent_job_id(caller: Caller, key: str) -> str:
    # A retry may come from another address, so only an API key sets callers apart.
    namespace = caller.name if caller.has_key else ""
    return hashlib.sha256(f"{namespace} {key}".encode()).hexdigest()[:24]


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(ascii(fields).encode()).hexdigest()
