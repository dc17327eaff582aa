"""What the compatibility APIs share. Their clients send every field, whatever the model can use."""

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
from pipelines.request.field_rules import Fields, unsupported_fields
from pipelines.request.field_types import Body
from pipelines.request.output_size import round_down
from pipelines.request.params import Img2Img, Txt2Img
from pipelines.request.validation import validate
from pipelines.sampling.names import sampler_name
from pipelines.specs.model import ModelSpec
from pipelines.tasks import EncodedImage, ImageTask, OutputOptions, Task
from server.admission import admit
from server.errors import TaskError
from server.registry.served_model import ServedModel
from server.requests import ResolvedRequest

# For each field that latentd cannot honor, the values at which it changes nothing.
NeutralValues = Mapping[str, Collection[Any]]

_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})


class LenientBody(Body):
    """A body that accepts undeclared fields. They are never echoed: some hold passwords."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)

    def refuse_unsupported(self, neutral: NeutralValues, prefix: str = "") -> None:
        """Raise `BadInputError` if one of these undeclared fields is neither empty nor neutral."""
        given = self.model_extra or {}
        for name, values in neutral.items():
            if _as_number(given.get(name)) not in (*_EMPTY_VALUES, *values):
                raise BadInputError(prefix + name, "is not supported, and would change the picture")


def _as_number(value: Any) -> Any:
    """Convert a number or a boolean that was sent as text. Other values pass through."""
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        with suppress(ValueError):
            return float(value)
    return value


@contextmanager
def renaming_errors(names: Mapping[str, str]) -> Iterator[None]:
    """Make errors name fields as the client does. `names` is keyed by native field."""
    try:
        yield
    except TaskError as error:
        error.field = _client_name(error.field, names)
        raise
    except BadInputError as error:
        first, *more = (
            FieldError(field=_client_name(each.field, names), message=each.message)
            for each in error.errors
        )
        raise BadInputError(first.field, first.message, *more, status=error.status) from error


def _client_name(field: str, names: Mapping[str, str]) -> str:
    """Replace the longest start of a dotted path that `names` has."""
    prefixes = [name for name in names if field == name or field.startswith(f"{name}.")]
    if not prefixes:
        return field
    prefix = max(prefixes, key=len)
    return names[prefix] + field.removeprefix(prefix)


def without_none(fields: Fields) -> Fields:
    """Return the fields that are set."""
    return {name: value for name, value in fields.items() if value is not None}


def to_base64(data: bytes) -> str:
    """Encode a file for a JSON reply."""
    return base64.b64encode(data).decode()


def full_size_preview(preview: EncodedImage, task: Task) -> bytes:
    """Return a preview at the size, and in the format, that the finished image will have."""
    assert isinstance(task, ImageTask)
    image = Image.open(io.BytesIO(preview.data))
    image_at_size = image.resize(task.output_size, Image.Resampling.BILINEAR)
    return encode_image(image_at_size, OutputOptions(task.output.format, task.output.quality))


def admit_leniently(fields: Fields, served: ServedModel) -> ResolvedRequest:
    """Resolve native fields, after rounding sizes and dropping what the model has no use for."""
    model = served.model
    fields = _with_rounded_size(without_none(fields), model)
    if isinstance(fields.get("hires"), dict):
        fields["hires"] = _with_rounded_size(fields["hires"], model)
    schema = Img2Img if "image" in fields else Txt2Img
    sampler = fields.get("sampler") or served.table.defaults.sampler or model.defaults.sampler
    for name in unsupported_fields(schema, fields, model, sampler_name(str(sampler))):
        del fields[name]
    return admit(validate(schema, fields), served)


def _with_rounded_size(fields: Fields, model: ModelSpec) -> Fields:
    """Round the sides down, as A1111 does. Invalid ones are left for validation to report."""
    rounded = dict(fields)
    for name in ("width", "height"):
        side = fields.get(name)
        if isinstance(side, int) and side > 0:
            rounded[name] = round_down(side, model)
    return rounded


def with_tasks_changed(resolved: ResolvedRequest, **changes: Any) -> ResolvedRequest:
    """Set attributes of every task. This is for what no native field can express."""
    return replace(resolved, tasks=[replace(task, **changes) for task in resolved.tasks])
