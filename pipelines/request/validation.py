"""Checks given fields against a parameter class, and names each one that is wrong."""

from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pipelines.errors import BadInputError, FieldError
from pipelines.request.field_rules import nested_schemas
from pipelines.request.field_types import Body
from pipelines.request.params import Img2Img

B = TypeVar("B", bound=Body)

# The fields that hold objects. A form or a spreadsheet gives them as JSON text.
NESTED_FIELDS = nested_schemas(Img2Img)

_ERRORS_SHOWN = 10
_LONGEST_FIELD_NAME = 80  # an unknown field's name is the caller's own text


def _field_error(error: ErrorDetails, schema: type[Body]) -> FieldError:
    location = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        owner = nested_schemas(schema)[location[0]] if len(location) > 1 else schema
        message = f"unknown field; allowed are {', '.join(owner.model_fields)}"
    elif error["type"] == "model_type":
        message = "must be a JSON object"
    else:
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return FieldError(field=".".join(location)[:_LONGEST_FIELD_NAME] or "body", message=message)


def validate(schema: type[B], fields: Any) -> B:
    """Return the fields as an instance of the schema, or raise `BadInputError`."""
    try:
        return schema.model_validate(fields)
    except ValidationError as invalid:
        first, *more = (_field_error(error, schema) for error in invalid.errors()[:_ERRORS_SHOWN])
        raise BadInputError(first.field, first.message, *more) from None
