"""What A1111 keeps for the whole server, kept here for each caller."""

import json

from fastapi import Request

from server.api.compat.a1111.schemas import Overrides
from server.api.handling import caller_of, service_of
from server.requests import GenerationRequest

WAITED_FOR: list[GenerationRequest] = []  # by the A1111 requests that this replica has open


def runs_of(request: Request) -> list[GenerationRequest]:
    return [run for run in WAITED_FOR if run.caller == caller_of(request)]


async def options_of(request: Request, overrides: Overrides | None = None) -> Overrides:
    job_manager = service_of(request).job_manager
    stored = await job_manager.call(
        job_manager.store.get_value, f"options:{caller_of(request).name}"
    )
    given = (
        overrides.model_dump(include=set(Overrides.model_fields), exclude_none=True)
        if overrides
        else {}
    )
    return Overrides.model_validate(json.loads(stored or "{}") | given)


async def keep_options(request: Request, options: Overrides) -> None:
    job_manager, text = (
        service_of(request).job_manager,
        json.dumps(options.model_dump(exclude_none=True)),
    )
    await job_manager.call(job_manager.store.set_value, f"options:{caller_of(request).name}", text)
