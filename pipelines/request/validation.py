"""Checks given fields against a parameter class, and names each one that is wrong."""

from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pipelines.errors import BadInputError, FieldError
from pipelines.request import params
from pipelines.request.params import Body

B = TypeVar("B", bound=Body)

NESTED_FIELDS: dict[str, type[Body]] = {
    "hires": params.HiresOptions,
    "slg": params.SkipLayerOptions,
    "loras": params.LoraOptions,
    "controlnets": params.ControlOptions,
    "photomaker": params.PhotoMakerOptions,
}

_ERRORS_SHOWN = 10


def _field_error(error: ErrorDetails, schema: type[Body]) -> FieldError:
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if error["type"] == "extra_forbidden":
        owner = NESTED_FIELDS[str(error["loc"][0])] if len(error["loc"]) > 1 else schema
        message = f"unknown field; allowed are {', '.join(owner.model_fields)}"
    elif error["type"] == "model_type":
        message = "must be a JSON object"
    return FieldError(field=".".join(map(str, error["loc"]))[:80] or "body", message=message)


def validate(schema: type[B], fields: Any) -> B:
    try:
        return schema.model_validate(fields)
    except ValidationError as invalid:
        first, *more = (_field_error(error, schema) for error in invalid.errors()[:_ERRORS_SHOWN])
        raise BadInputError(first.field, first.message, *more) from None
