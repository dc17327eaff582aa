"""Errors, as RFC 9457 problem details, or as a dialect has them."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from pipelines.errors import BadInputError
from server.problems import ProblemDetails, describe_error, make_problem

MEDIA_TYPE = "application/problem+json"
_RETRY_SOON = {"Retry-After": "5"}


def problem_of(error: BaseException) -> tuple[ProblemDetails, Mapping[str, str]]:
    """Return the problem details for any error, and the headers that its response needs."""
    if isinstance(error, HTTPException):
        return make_problem(error.status_code, error.detail), error.headers or {}
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = BadInputError(str(first["loc"][-1]), first["msg"].replace("Input should", "must"))
    problem = describe_error(error)
    return problem, _RETRY_SOON if problem.status in (429, 503) else {}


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
