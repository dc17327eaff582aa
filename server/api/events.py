"""A request's progress, previews and result, as server-sent events."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import Response

from pipelines.catalog.tasks import Progress
from server.pool.jobs import Listener

MEDIA_TYPE = "text/event-stream"


def _event(name: str, data: bytes) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), data)


def _progress(index: int, progress: Progress) -> bytes:
    fields: dict[str, object] = {"image": index, "step": progress.step, "steps": progress.steps}
    if picture := progress.preview:
        data = base64.b64encode(picture.data).decode()
        fields |= {"data": data, "width": picture.width, "height": picture.height}
    return _event("preview" if picture else "progress", json.dumps(fields).encode())


async def events(answer: Callable[[Listener], Awaitable[Response]]) -> AsyncIterator[bytes]:
    """A reader that falls behind gets only each picture's latest step and latest preview."""
    unsent: dict[tuple[int, bool], Progress] = {}
    changed = asyncio.Event()

    def hear(index: int, progress: Progress) -> None:
        key = index, progress.preview is not None
        unsent.pop(key, None)  # so that they stay in order
        unsent[key] = progress
        changed.set()

    answering = asyncio.ensure_future(answer(hear))
    answering.add_done_callback(lambda _: changed.set())
    try:
        while unsent or not answering.done():
            if unsent:
                key = next(iter(unsent))
                yield _progress(key[0], unsent.pop(key))
            else:
                await changed.wait()
                changed.clear()
        response = answering.result()
        yield _event("result" if response.status_code == 200 else "error", bytes(response.body))
    finally:
        answering.cancel()
