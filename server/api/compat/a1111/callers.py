"""The open requests and the options, which A1111 keeps for the whole server and we by caller."""

import json

from fastapi import Request

from server.api.compat.a1111.schemas import Overrides
from server.api.handling import caller_of, service_of
from server.requests import GenerationRequest

OPEN_REQUESTS: list[GenerationRequest] = []  # those that A1111 clients wait for, on this replica


def open_requests(request: Request) -> list[GenerationRequest]:
    """Return the caller's open requests, oldest first."""
    return [run for run in OPEN_REQUESTS if run.caller == caller_of(request)]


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
