"""Lets a setting that has a fixed set of values be written in any letter case."""

from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationInfo, field_validator


def choices_of(annotation: Any) -> list[str]:
    """Return the values of every `Literal` in a type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices_of(inner)]


def _lower_case(given: Any) -> Any:
    if isinstance(given, list):
        return [_lower_case(item) for item in given]
    return given.strip().lower() if isinstance(given, str) else given


class AnyCaseChoices(BaseModel):
    """A base class for tables of settings, whose choices are all in lower case."""

    @field_validator("*", mode="before")
    @classmethod
    def _lower_case_choices(cls, given: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        return _lower_case(given) if choices_of(field.annotation) else given
