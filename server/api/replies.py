"""A request's pictures, as JSON or as the bare file that its Accept header asks for."""

import base64
import json
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from fastapi import Response

from pipelines.catalog.tasks import Format, Upscaling
from server.api import events
from server.api.admission import Admitted
from server.api.problems import BadInputError
from server.api.schemas import Body, ImageReply, Img2Vid, MediaRequest, Reply, Txt2Img
from server.pool.jobs import Result

_PICTURES: dict[str, Format] = {"image/png": "png", "image/jpeg": "jpeg", "image/webp": "webp"}
_VIDEOS: dict[str, Format] = {"video/mp4": "mp4", "image/webp": "webp"}
_JSON = ("application/json", "*/*")

Manner = Literal["json", "bare", "events"]


def media_types(schema: type[Body]) -> dict[str, Format]:
    return _VIDEOS if schema is Img2Vid else _PICTURES


def _accepted(header: str, known: Collection[str]) -> list[str]:
    """The types that we can send, most wanted first."""
    weights = {}
    for item in header.lower().split(","):
        media_type, *options = (part.strip() for part in item.split(";"))
        weights[media_type] = 0.999 if media_type == "*/*" else 1.0  # named types go first
        for option in options:
            with suppress(ValueError):
                weights[media_type] = float(option.removeprefix("q="))
    return sorted((t for t in weights if t in known and weights[t] > 0), key=lambda t: -weights[t])


def negotiate(accept: str, request: MediaRequest) -> tuple[Format, Manner]:
    """The file format, and how to send it."""
    files = media_types(type(request))
    ranges = {f"{name.partition('/')[0]}/*": files[name] for name in reversed(files)}
    accepted = _accepted(accept, (*files, *ranges, *_JSON, events.MEDIA_TYPE)) or ["*/*"]
    streams = accepted[0] == events.MEDIA_TYPE
    if isinstance(request, Txt2Img) and request.previews and not streams:
        raise BadInputError("previews", f"needs the header Accept: {events.MEDIA_TYPE}")
    if streams or accepted[0] in _JSON:
        return request.format or next(iter(files.values())), "events" if streams else "json"
    if isinstance(request, Txt2Img) and request.count > 1:
        raise BadInputError("count", "must be 1 when Accept asks for a bare picture")
    chosen = request.format or (files | ranges)[accepted[0]]
    media_type = _media_type(chosen)
    if not {media_type, f"{media_type.partition('/')[0]}/*", "*/*"} & set(accepted):
        raise BadInputError("format", f"must agree with Accept, which asks for {accepted[0]}")
    return chosen, "bare"


def _media_type(file_format: Format) -> str:
    return f"{'video' if file_format == 'mp4' else 'image'}/{file_format}"


def reply(admitted: Admitted, results: list[Result], seconds: float, *, bare: bool) -> Response:
    seeds = [None if isinstance(task, Upscaling) else task.seed for task in admitted.tasks]
    if bare:
        headers = {} if seeds[0] is None else {"X-Seed": str(seeds[0])}
        media_type = _media_type(admitted.tasks[0].output.format)
        return Response(results[0].picture.data, headers=headers, media_type=media_type)
    pictures = [result.picture for result in results]
    images = [
        ImageReply(
            data=base64.b64encode(p.data).decode(), seed=seed, width=p.width, height=p.height
        )
        for p, seed in zip(pictures, seeds, strict=True)
    ]
    slowest = {stage: max(r.timings[stage] for r in results) for stage in results[0].timings}
    timings = {stage: round(time, 4) for stage, time in ({"total": seconds} | slowest).items()}
    body = Reply(images=images, settings=admitted.settings, timings=timings)
    return Response(json.dumps(body.model_dump()), media_type="application/json")
