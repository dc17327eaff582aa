"""Errors, as RFC 9457 problem details, or as a dialect has them."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from pipelines.errors import BadInputError, FieldError
from server.errors import QueueFullError, TaskError

MEDIA_TYPE = "application/problem+json"
_RETRY_SOON = {"Retry-After": "5"}
_STATUS_BY_CAUSE = {"out_of_memory": 507, "unavailable": 503}


class ProblemDetails(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] | None = None
    cause: str | None = None


def problem_of(error: BaseException) -> tuple[ProblemDetails, Mapping[str, str]]:
    """With the reply's headers."""
    errors, cause = None, None
    headers: Mapping[str, str] = {}
    if isinstance(error, TaskError) and error.field:
        error = BadInputError(error.field, str(error))
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = BadInputError(str(first["loc"][-1]), first["msg"].replace("Input should", "must"))
    match error:
        case BadInputError():
            status, detail, errors = error.status, str(error), error.errors
        case QueueFullError():
            status, detail, headers = 429, str(error), _RETRY_SOON
        case TaskError():
            status, detail, cause = _STATUS_BY_CAUSE.get(error.cause, 500), str(error), error.cause
            headers = _RETRY_SOON if status == 503 else {}
        case HTTPException():
            status, detail, headers = error.status_code, error.detail, error.headers or {}
        case _:
            status, detail = 500, "an internal error occurred; the server's log has the details"
            cause = "internal"
    title = HTTPStatus(status).phrase
    return ProblemDetails(
        title=title, status=status, detail=detail, errors=errors, cause=cause
    ), headers


def openai_error(problem: ProblemDetails) -> dict[str, Any]:
    field = problem.errors[0].field if problem.errors else None
    kind = "server_error" if problem.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if problem.status == 429 else kind
    code = "model_not_found" if field == "model" else problem.cause
    return {"error": {"message": problem.detail, "type": kind, "param": field, "code": code}}


def error_response(path: str, error: BaseException) -> Response:
    """In the shape of the dialect that the path belongs to."""
    problem, headers = problem_of(error)
    body, status, media_type = (
        problem.model_dump(exclude_none=True),
        problem.status,
        "application/json",
    )
    if path.startswith(("/sdapi/", "/controlnet/")):
        body = {
            "error": problem.title,
            "detail": problem.detail,
            "body": "",
            "errors": problem.detail,
        }
    elif path.startswith("/v1/"):
        body, status = openai_error(problem), 400 if status == 422 else status
        # Its client would run a failing picture three times.
        headers = {**headers, "X-Should-Retry": str("Retry-After" in headers).lower()}
    elif path.startswith("/sdcpp/"):
        body, status = {"error": problem.detail}, 400 if status == 422 else status
    else:
        media_type = MEDIA_TYPE
    return Response(json.dumps(body), status, headers, media_type)
