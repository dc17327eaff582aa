"""What A1111 keeps for the whole server, kept here for each caller."""

import json

from fastapi import Request

from server.api.compat.a1111.schemas import Overrides
from server.api.handling import caller_of, service_of
from server.requests import Run

WAITED_FOR: list[Run] = []  # by the A1111 requests that this replica has open


def runs_of(request: Request) -> list[Run]:
    return [run for run in WAITED_FOR if run.caller == caller_of(request)]


async def options_of(request: Request, overrides: Overrides | None = None) -> Overrides:
    keeper = service_of(request).keeper
    stored = await keeper.call(keeper.store.note, f"options:{caller_of(request).name}")
    given = (
        overrides.model_dump(include=set(Overrides.model_fields), exclude_none=True)
        if overrides
        else {}
    )
    return Overrides.model_validate(json.loads(stored or "{}") | given)


async def keep_options(request: Request, options: Overrides) -> None:
    keeper, text = service_of(request).keeper, json.dumps(options.model_dump(exclude_none=True))
    await keeper.call(keeper.store.set_note, f"options:{caller_of(request).name}", text)
