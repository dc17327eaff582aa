"""What the dialects share: their clients send every field, whatever the model can use."""

import base64
import io
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from PIL import Image
from pydantic import ConfigDict

from pipelines.errors import BadInputError, FieldError
from pipelines.media.image_files import encode_image
from pipelines.request.params import Body, Img2Img, Txt2Img
from pipelines.request.validation import validate
from pipelines.sampling.names import SAMPLERS, sampler_name, scheduler_name
from pipelines.specs.family import FlowSchedule
from pipelines.tasks import EncodedImage, ImageTask, OutputOptions, Task
from server.admission import admit_drawing
from server.errors import TaskError
from server.registry.served_model import ServedModel
from server.requests import ResolvedRequest

Fields = dict[str, Any]


class Lenient(Body):
    """Fields that it does not declare are kept aside, and never shown: some hold passwords."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)

    def refuse_changed(self, neutral: Mapping[str, Collection[Any]], prefix: str = "") -> None:
        refuse_changed(self.model_extra or {}, neutral, prefix)


def refuse_changed(given: Fields, neutral: Mapping[str, Collection[Any]], prefix: str = "") -> None:
    """`neutral` has, for fields that we cannot honour, the values that change nothing."""
    for name, harmless in neutral.items():
        value = given.get(name)
        if isinstance(value, str):
            with suppress(ValueError):
                value = float({"true": "1", "false": "0"}.get(value.lower(), value))
        if value not in (None, "", [], {}, *harmless):
            raise BadInputError(prefix + name, "is not supported, and would change the picture")


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Errors name a native field, or the start of one, as the client spells it."""

    def spelt(field: str) -> str:
        known = (name for name in names if f"{field}.".startswith(f"{name}."))
        name = max(known, key=len, default=None)
        return field if name is None else names[name] + field.removeprefix(name)

    try:
        yield
    except TaskError as error:
        error.field = spelt(error.field)
        raise
    except BadInputError as error:
        first, *more = (FieldError(field=spelt(e.field), message=e.message) for e in error.errors)
        raise BadInputError(first.field, first.message, *more, status=error.status) from error


def rounded(side: float, served: ServedModel) -> int:
    """Down, as A1111 does."""
    multiple = served.model.family.size_multiple
    return max(1, int(side) // multiple) * multiple


def as_upload(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    Image.frombytes(picture.mode, picture.size, picture.tobytes()).save(file, "tiff")
    return file.getvalue()


def in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def enlarged_preview(preview: EncodedImage, task: Task) -> bytes:
    """At the size and in the format that the finished picture would have."""
    assert isinstance(task, ImageTask)
    picture = Image.open(io.BytesIO(preview.data)).resize(
        task.output_size, Image.Resampling.BILINEAR
    )
    return encode_image(picture, OutputOptions(task.output.format, task.output.quality))


def admit_leniently(fields: Fields, served: ServedModel) -> ResolvedRequest:
    """Rounds the sizes, and drops what this model or sampler has no use for."""
    model, fields = served.model, {k: v for k, v in fields.items() if v is not None}
    for table in (fields, fields.get("hires")):
        for side in ("width", "height"):
            if isinstance(table, dict) and isinstance(table.get(side), int) and table[side] > 0:
                table[side] = rounded(table[side], served)
    sampler = sampler_name(
        str(fields.get("sampler") or served.table.defaults.sampler or model.defaults.sampler)
    )
    useless = {
        "eta": sampler in SAMPLERS and SAMPLERS[sampler].eta is None,
        "guidance": model.defaults.guidance is None,
        "flow_shift": not isinstance(model.family.noise, FlowSchedule),
        "slg": not model.family.skips_layers,
        "clip_skip": model.family.video or model.max_clip_skip == 1,
        "scheduler": scheduler_name(str(fields.get("scheduler"))) == "ays" and not model.family.ays,
    }
    kept = {name: value for name, value in fields.items() if not useless.get(name)}
    request = validate(Img2Img if "image" in kept else Txt2Img, kept)
    return admit_drawing(request, served, request.format or "png")


def with_tasks_changed(resolved: ResolvedRequest, **changes: Any) -> ResolvedRequest:
    return replace(resolved, tasks=[replace(task, **changes) for task in resolved.tasks])
