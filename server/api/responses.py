"""A request's pictures, as JSON or as the bare file that its Accept header asks for."""

import base64
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, Literal

from fastapi import Response

from pipelines.errors import BadInputError
from pipelines.request.params import Body, Img2Vid, MediaRequest, Txt2Img
from pipelines.tasks import Format
from server.api.schemas import ImageReply, Reply
from server.jobs import snapshots
from server.jobs.records import ImageInfo
from server.requests import GenerationRequest

EVENT_STREAM = "text/event-stream"
_PICTURES: dict[str, Format] = {"image/png": "png", "image/jpeg": "jpeg", "image/webp": "webp"}
_VIDEOS: dict[str, Format] = {"video/mp4": "mp4", "image/webp": "webp"}
_JSON = ("application/json", "*/*")

ResponseMode = Literal["json", "bare", "events"]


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


def negotiate(accept: str, request: MediaRequest) -> tuple[Format, ResponseMode]:
    """The file format, and how to send it."""
    files = media_types(type(request))
    ranges = {f"{name.partition('/')[0]}/*": files[name] for name in reversed(files)}
    accepted = _accepted(accept, (*files, *ranges, *_JSON, EVENT_STREAM)) or ["*/*"]
    streams = accepted[0] == EVENT_STREAM
    if isinstance(request, Txt2Img) and request.previews and not streams:
        raise BadInputError("previews", f"needs the header Accept: {EVENT_STREAM}")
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


def as_json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, because a file's name need not be UTF-8."""
    return Response(json.dumps(body), status, headers, "application/json")


def as_file(data: bytes, file_format: Format, seed: int | None) -> Response:
    headers = {} if seed is None else {"X-Seed": str(seed)}
    return Response(data, headers=headers, media_type=_media_type(file_format))


def reply_of(
    images: list[ImageInfo],
    files: Iterable[bytes],
    settings: dict[str, Any],
    timings: dict[str, float],
) -> dict[str, Any]:
    listed = [
        ImageReply(data=base64.b64encode(data).decode(), **facts.model_dump(exclude={"format"}))
        for facts, data in zip(images, files, strict=True)
    ]
    return Reply(images=listed, settings=settings, timings=timings).model_dump()


def result_of(run: GenerationRequest) -> dict[str, Any]:
    fields, files = snapshots.ended(run)
    return reply_of(fields["images"], files.values(), run.settings, run.timings)
