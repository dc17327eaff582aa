"""A request's pictures, as JSON or as the bare file that its Accept header asks for."""

import base64
import json
from contextlib import suppress

from fastapi import Response

from pipelines.catalog.tasks import Drawing, Format
from server.api.admission import Admitted
from server.api.problems import BadInputError
from server.api.schemas import ImageReply, PictureRequest, Reply, Txt2Img
from server.pool.jobs import Result

MEDIA_TYPES: dict[str, Format] = {"image/png": "png", "image/jpeg": "jpeg", "image/webp": "webp"}


def _accepted(header: str) -> list[str]:
    """The types that we can send, most wanted first."""
    weights = {}
    for item in header.lower().split(","):
        media_type, *options = (part.strip() for part in item.split(";"))
        weights[media_type] = 0.999 if media_type == "*/*" else 1.0  # named types go first
        for option in options:
            with suppress(ValueError):
                weights[media_type] = float(option.removeprefix("q="))
    known = (*MEDIA_TYPES, "image/*", "application/json", "*/*")
    return sorted((t for t in weights if t in known and weights[t] > 0), key=lambda t: -weights[t])


def negotiate(accept: str, request: PictureRequest) -> tuple[Format, bool]:
    """The file format, and whether to send the file bare."""
    accepted = _accepted(accept)
    if not accepted or not accepted[0].startswith("image/"):
        return request.format or "png", False
    if isinstance(request, Txt2Img) and request.count > 1:
        raise BadInputError("count", "must be 1 when Accept asks for a bare picture")
    chosen = request.format or MEDIA_TYPES.get(accepted[0], "png")
    if not {f"image/{chosen}", "image/*", "*/*"} & set(accepted):
        raise BadInputError("format", f"must agree with Accept, which asks for {accepted[0]}")
    return chosen, True


def reply(admitted: Admitted, results: list[Result], seconds: float, *, bare: bool) -> Response:
    seeds = [task.seed if isinstance(task, Drawing) else None for task in admitted.tasks]
    if bare:
        headers = {} if seeds[0] is None else {"X-Seed": str(seeds[0])}
        media_type = f"image/{admitted.tasks[0].output.format}"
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
