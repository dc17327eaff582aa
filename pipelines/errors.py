"""Errors whose message is meant for the person who chose the file."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from pipelines.tasks import NamedFile


class ModelError(Exception):
    """A model file cannot be used. The message is one line that names the cause."""


class AdapterError(ModelError):
    """A file that a request names cannot be used with the model. `field` is where it names it."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def attributed_to(field: str, file: NamedFile) -> Iterator[None]:
    """A client hears of a file by its name, never by its path."""
    try:
        yield
    except (ModelError, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error).removeprefix(f"{file.path}: ")
        cause = cause.replace(str(file.path.parent), "")
        raise AdapterError(f"{file.name!r} cannot be used: {cause}", field) from error


class NotFiniteError(ArithmeticError):
    pass


class FieldError(BaseModel):
    field: str
    message: str


class BadInputError(Exception):
    def __init__(self, field: str, message: str, *more: FieldError, status: int = 422) -> None:
        self.errors, self.status = [FieldError(field=field, message=message), *more], status
        super().__init__("; ".join(f"{error.field}: {error.message}" for error in self.errors))
