"""Reads a request's body: multipart, or else JSON whatever its content type says."""

import asyncio
import json
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.datastructures import UploadFile
from starlette.types import Message

from server.api import schemas
from server.api.problems import BadInputError, FieldError
from server.api.schemas import Body

B = TypeVar("B", bound=Body)

_FILES = ("image", "mask", "control_image", "photos")
_NESTED: dict[str, type[Body]] = {
    "hires": schemas.HiresOptions,
    "slg": schemas.SkipLayerOptions,
    "loras": schemas.LoraOptions,
    "controlnets": schemas.ControlOptions,
    "photomaker": schemas.PhotoMakerOptions,
}
_ERRORS_SHOWN = 10


def _limited(request: Request, megabytes: int) -> Request:
    left = megabytes * 2**20
    too_large = BadInputError("body", f"must be at most {megabytes} MB", status=413)
    if int(request.headers.get("content-length", 0)) > left:
        raise too_large

    async def receive() -> Message:
        nonlocal left
        message = await request.receive()
        left -= len(message.get("body", b""))
        if left < 0:
            raise too_large
        return message

    return Request(request.scope, receive)


async def _read_form(request: Request, megabytes: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    async with request.form(max_files=24, max_fields=64, max_part_size=megabytes * 2**20) as form:
        for name, part in form.multi_items():
            if name in fields and name != "photos":
                raise BadInputError(name, "must be given once")
            value = await part.read() if isinstance(part, UploadFile) else part
            if isinstance(value, bytes) and name not in _FILES:
                try:
                    value = value.decode("utf-8-sig")
                except UnicodeDecodeError:
                    raise BadInputError(
                        name, "must be UTF-8 text; files are " + ", ".join(_FILES)
                    ) from None
            if name in _NESTED:
                with suppress(ValueError, RecursionError):  # validation names what it should be
                    value = json.loads(value)
            fields[name] = [*fields.get(name, []), value] if name == "photos" else value
    return fields


def _field_error(error: ErrorDetails, schema: type[Body]) -> FieldError:
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if error["type"] == "extra_forbidden":
        owner = _NESTED[str(error["loc"][0])] if len(error["loc"]) > 1 else schema
        message = f"unknown field; allowed are {', '.join(owner.model_fields)}"
    elif error["type"] == "model_type":
        message = "must be a JSON object"
    return FieldError(field=".".join(map(str, error["loc"]))[:80] or "body", message=message)


def _validate(schema: type[B], fields: dict[str, Any] | bytes) -> B:
    try:
        return schema.model_validate(json.loads(fields) if isinstance(fields, bytes) else fields)
    except ValidationError as invalid:
        first, *more = (_field_error(error, schema) for error in invalid.errors()[:_ERRORS_SHOWN])
        raise BadInputError(first.field, first.message, *more) from None
    except (ValueError, RecursionError) as error:
        message = f"must be a JSON object or a multipart form ({error})"
        raise BadInputError("body", message, status=400) from None


async def read_body(request: Request, schema: type[B], megabytes: int) -> B:
    request = _limited(request, megabytes)
    multipart = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    fields = await _read_form(request, megabytes) if multipart else await request.body()
    return await asyncio.to_thread(_validate, schema, fields)
