"""The errors that fail one request. It imports neither torch nor FastAPI.

An error's type says what to do next. After one of `RECOVERABLE_ERRORS`, only the request that
caused it fails. After `devices.errors.DeviceError`, the worker ends and is replaced.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from devices.errors import ForwardError, OutOfMemoryError
from pipelines.tasks import NamedFile


class RequestError(Exception):
    """One request cannot be served. The worker and every other request carry on."""


class ModelError(RequestError):
    """A model file cannot be used. The message is one line that names the cause."""


class DownloadingError(ModelError):
    """A file is incomplete. It may become usable without any change to its size or time."""


class AdapterError(ModelError):
    """A file that a request names cannot be used with the model. `field` is where it names it.

    `paths` are the files that may be at fault, and are never shown to a client.
    """

    def __init__(self, message: str, field: str = "", paths: Sequence[Path] = ()) -> None:
        super().__init__(message)
        self.field = field
        self.paths = paths


class NotFiniteError(RequestError, ArithmeticError):
    """A network's output holds NaN or infinite values."""


class FieldError(BaseModel):
    field: str
    message: str


class BadInputError(RequestError):
    """One or more fields of a request are invalid. `status` is the HTTP status to answer with."""

    def __init__(self, field: str, message: str, *more: FieldError, status: int = 422) -> None:
        self.errors = [FieldError(field=field, message=message), *more]
        self.status = status
        super().__init__("; ".join(f"{error.field}: {error.message}" for error in self.errors))

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, unpickling would call the constructor with the joined message alone.
        first, *more = self.errors
        return partial(type(self), status=self.status), (first.field, first.message, *more)


# `devices` cannot import this package, so its two recoverable errors have no base in common.
RECOVERABLE_ERRORS = (RequestError, ForwardError, OutOfMemoryError)


def one_line(error: BaseException) -> str:
    """Return an error's message on one line, or its type's name if it has no message."""
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def attributed_to(field: str, file: NamedFile) -> Iterator[None]:
    """Report a failure to load `file` as an `AdapterError` on the request field that named it.

    The message gives the file's name, because clients must not learn the server's paths.
    """
    try:
        yield
    except (ModelError, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error).removeprefix(f"{file.path}: ")
        cause = cause.replace(str(file.path.parent), "")
        raise AdapterError(f"{file.name!r} cannot be used: {cause}", field, [file.path]) from error
