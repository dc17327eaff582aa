"""A run's progress, previews and result, as server-sent events."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from pipelines.tasks import Progress
from server.api.errors import problem_of
from server.api.responses import EVENT_STREAM, result_of
from server.requests import GenerationRequest

HEARTBEAT = 2  # seconds; proxies close a silent connection
KEEP_ALIVE = b":\n\n"


class EventStream(StreamingResponse):
    """`owned` is a run that nobody else waits for, and so ends with the connection."""

    def __init__(
        self, events: AsyncIterator[bytes], owned: GenerationRequest | None = None
    ) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=unbuffered, media_type=EVENT_STREAM)
        self._owned = owned

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._owned:
                self._owned.cancel()


def event(name: str, data: Any) -> bytes:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()


def waiting_event(position: int | None) -> bytes:
    return event("queued", {"position": position}) if position else KEEP_ALIVE


def progress_event(index: int, progress: Progress) -> bytes:
    fields: dict[str, object] = {"image": index, "step": progress.step, "steps": progress.steps}
    if picture := progress.preview:
        data = base64.b64encode(picture.data).decode()
        fields |= {"data": data, "width": picture.width, "height": picture.height}
    return event("preview" if picture else "progress", fields)


def error_event(error: BaseException) -> bytes:
    return event("error", problem_of(error)[0].model_dump(exclude_none=True))


async def events(run: GenerationRequest) -> AsyncIterator[bytes]:
    yield waiting_event(run.position)
    async for change in run.changes(HEARTBEAT):
        yield progress_event(*change) if change else waiting_event(run.position)
    if run.error:
        yield error_event(run.error)
    else:
        yield await asyncio.to_thread(lambda: event("result", result_of(run)))
