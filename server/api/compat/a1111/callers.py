"""The open requests and the options, which A1111 keeps for the whole server and we by caller."""

import json
import time
from collections import deque

from fastapi import Request

from server.api.compat.a1111.schemas import Overrides
from server.api.handling import caller_of, service_of
from server.requests import Caller, GenerationRequest

OPEN_REQUESTS: list[GenerationRequest] = []  # those that A1111 clients wait for, on this replica

# SillyTavern stops a request by hanging up and also calling /interrupt, which names no request.
_HANG_UP_SECONDS = 2
_hang_ups: deque[tuple[Caller, float]] = deque(maxlen=1000)  # each with its time


def open_requests(request: Request) -> list[GenerationRequest]:
    """Return the caller's open requests, oldest first."""
    return [run for run in OPEN_REQUESTS if run.caller == caller_of(request)]


def unfinished_requests(request: Request) -> list[GenerationRequest]:
    """Return the caller's open requests that still have an image to generate, oldest first."""
    runs = open_requests(request)
    return [run for run in runs if not all(task.outcome.done() for task in run.tasks)]


def record_hang_up(request: Request) -> None:
    """Remember that the caller has abandoned a request, for the /interrupt that may follow."""
    _hang_ups.append((caller_of(request), time.monotonic()))


def take_hang_up(request: Request) -> bool:
    """Say whether the caller has just abandoned a request. Each one counts only once."""
    for caller, moment in _hang_ups:
        if caller == caller_of(request) and time.monotonic() - moment < _HANG_UP_SECONDS:
            _hang_ups.remove((caller, moment))
            return True
    return False


async def load_options(request: Request, overrides: Overrides | None = None) -> Overrides:
    """Return the caller's saved options, with any `overrides` applied."""
    manager = service_of(request).job_manager
    saved = await manager.call(manager.store.get_value, _options_key(request))
    options = json.loads(saved or "{}")
    if overrides:
        options |= overrides.model_dump(include=set(Overrides.model_fields), exclude_none=True)
    return Overrides.model_validate(options)


async def save_options(request: Request, options: Overrides) -> None:
    """Save the caller's options in the job store, where every replica sees them."""
    manager = service_of(request).job_manager
    text = json.dumps(options.model_dump(exclude_none=True))
    await manager.call(manager.store.set_value, _options_key(request), text)


def _options_key(request: Request) -> str:
    return f"options:{caller_of(request).name}"
