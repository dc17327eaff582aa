"""Lets a function take the old names of its parameters."""

import dataclasses
from collections.abc import Callable
from functools import wraps
from typing import Any

from devices.legacy.table import Renames
from devices.legacy.warning import warn_renamed


def accept_keywords(function: Callable[..., Any], renames: Renames) -> Callable[..., Any]:
    """Return a wrapper of `function` that renames old keyword arguments."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            for old in [name for name in kwargs if name in renames]:
                warn_renamed(f"{function.__qualname__}({old}=)", renames[old])
                _set_keyword(kwargs, renames[old], kwargs.pop(old))
        return function(*args, **kwargs)

    vars(wrapper)["old_keywords"] = getattr(function, "old_keywords", {}) | renames
    return wrapper


def _set_keyword(kwargs: dict[str, Any], path: str, value: Any) -> None:
    """Set an argument, or with a dotted path a field of a dataclass that is an argument.

    A value that is there already is overwritten, because `dataclasses.replace` passes every field
    under its current name beside the ones that its caller gave.
    """
    name, _, inner_path = path.partition(".")
    if inner_path:
        if name not in kwargs:
            raise TypeError(f"{inner_path} is now a field of the argument {name}")
        fields = dict(vars(kwargs[name]))
        _set_keyword(fields, inner_path, value)
        inner_name = inner_path.partition(".")[0]
        value = dataclasses.replace(kwargs[name], **{inner_name: fields[inner_name]})
    kwargs[name] = value
