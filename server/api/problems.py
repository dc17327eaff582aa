"""Errors, as RFC 9457 problem details."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from server.pool.jobs import JobError, QueueFullError

MEDIA_TYPE = "application/problem+json"
_RETRY_SOON = {"Retry-After": "5"}
_STATUS_BY_CAUSE = {"out_of_memory": 507, "unavailable": 503}


class FieldError(BaseModel):
    field: str
    message: str


class ProblemDetails(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] | None = None
    cause: str | None = None


class BadInputError(Exception):
    def __init__(self, field: str, message: str, *more: FieldError, status: int = 422) -> None:
        self.errors, self.status = [FieldError(field=field, message=message), *more], status
        super().__init__("; ".join(f"{error.field}: {error.message}" for error in self.errors))


def problem_response(error: Exception) -> Response:
    errors, cause = None, None
    headers: Mapping[str, str] | None = None
    if isinstance(error, JobError) and error.field:
        error = BadInputError(error.field, str(error))
    match error:
        case BadInputError():
            status, detail, errors = error.status, str(error), error.errors
        case QueueFullError():
            status, detail, headers = 429, "the queue is full; try again shortly", _RETRY_SOON
        case JobError():
            status, detail, cause = _STATUS_BY_CAUSE.get(error.cause, 500), str(error), error.cause
            headers = _RETRY_SOON if status == 503 else None
        case HTTPException():
            status, detail, headers = error.status_code, error.detail, error.headers
        case _:
            status, detail = 500, "an internal error occurred; the server's log has the details"
            cause = "internal"
    problem = ProblemDetails(
        title=HTTPStatus(status).phrase, status=status, detail=detail, errors=errors, cause=cause
    )
    return Response(json.dumps(problem.model_dump(exclude_none=True)), status, headers, MEDIA_TYPE)
