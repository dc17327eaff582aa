"""Adds the settings that single model families declare to a class of settings."""

from typing import Any, TypeVar

from pydantic import BaseModel, Field, create_model

from pipelines.families.registry import FAMILY_SETTINGS

T = TypeVar("T", bound=BaseModel)


def with_family_settings(settings_class: type[T]) -> type[T]:
    """Return the class with an optional field for each `FamilySetting`."""
    fields: dict[str, Any] = {
        name: (
            setting.type | None,
            Field(None, ge=setting.minimum, description=setting.description),
        )
        for name, setting in FAMILY_SETTINGS.items()
    }
    return create_model(
        settings_class.__name__,
        __base__=settings_class,
        __module__=settings_class.__module__,
        __doc__=settings_class.__doc__,
        **fields,
    )
