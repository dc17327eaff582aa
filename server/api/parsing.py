"""Reads a request's body: multipart, or else JSON whatever its content type says."""

import asyncio
import json
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.types import Message

from pipelines.errors import BadInputError
from pipelines.request.params import Body
from pipelines.request.validation import NESTED_FIELDS, validate

B = TypeVar("B", bound=Body)

_FILES = ("image", "mask", "control_image", "photos", "image[]")
_REPEATED = ("photos", "image[]")
_MOST_VALUES = 120_000  # two prompts may be all commas
_SMALL_BODY = 4096  # bytes that take less time to check than to hand to a thread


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
            if name in fields and name not in _REPEATED:
                raise BadInputError(name, "must be given once")
            value = await part.read() if isinstance(part, UploadFile) else part
            if isinstance(value, bytes) and name not in _FILES:
                try:
                    value = value.decode("utf-8-sig")
                except UnicodeDecodeError:
                    raise BadInputError(
                        name, "must be UTF-8 text; files are " + ", ".join(_FILES)
                    ) from None
            if name in NESTED_FIELDS and sum(map(value.count, ",[{")) <= _MOST_VALUES:  # type: ignore[arg-type]
                with suppress(ValueError, RecursionError):  # validation names what it should be
                    value = json.loads(value)
            fields[name] = [*fields.get(name, []), value] if name in _REPEATED else value
    return fields


async def read_fields(request: Request) -> dict[str, Any]:
    megabytes = request.app.state.service.settings.max_body_mb
    request = _limited(request, megabytes)
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _read_form(request, megabytes)
    body = await request.body()
    if sum(map(body.count, b",[{")) > _MOST_VALUES:  # parsing holds the interpreter's lock
        raise BadInputError("body", f"must hold at most {_MOST_VALUES} values", status=413)
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        message = f"must be a JSON object or a multipart form ({error})"
        raise BadInputError("body", message, status=400) from None
    if not isinstance(fields, dict):
        raise BadInputError("body", "must be a JSON object")
    return fields


async def read_body(request: Request, schema: type[B]) -> B:
    fields = await read_fields(request)
    if int(request.headers.get("content-length", _SMALL_BODY)) < _SMALL_BODY:
        return validate(schema, fields)
    return await asyncio.to_thread(validate, schema, fields)
