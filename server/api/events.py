"""A run's progress, previews and result, as server-sent events."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from server.api.problems import problem_of
from server.api.replies import EVENT_STREAM, result_of
from server.runs import Run

HEARTBEAT = 2  # seconds; proxies close a silent connection
KEEP_ALIVE = b":\n\n"


class EventStream(StreamingResponse):
    """`owned` is a run that nobody else waits for, and so ends with the connection."""

    def __init__(self, events: AsyncIterator[bytes], owned: Run | None = None) -> None:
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


async def events(run: Run) -> AsyncIterator[bytes]:
    if place := run.position:
        yield event("queued", {"position": place})
    async for change in run.changes(HEARTBEAT):
        if change is None:
            yield event("queued", {"position": place}) if (place := run.position) else KEEP_ALIVE
            continue
        index, progress = change
        fields: dict[str, object] = {"image": index, "step": progress.step, "steps": progress.steps}
        if picture := progress.preview:
            data = base64.b64encode(picture.data).decode()
            fields |= {"data": data, "width": picture.width, "height": picture.height}
        yield event("preview" if picture else "progress", fields)
    if run.error:
        yield event("error", problem_of(run.error)[0].model_dump(exclude_none=True))
    elif run.state == "cancelled":
        yield event("cancelled", {})
    else:
        yield await asyncio.to_thread(lambda: event("result", result_of(run).model_dump()))
