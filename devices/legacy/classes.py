"""Gives a current class its old attributes, methods and keywords, in place."""

import inspect
from typing import Any

from devices.legacy.attributes import AdaptedAttribute, RenamedAttribute
from devices.legacy.keywords import accept_keywords
from devices.legacy.table import Renames, Table
from devices.legacy.warning import warn_renamed


def restore_class(cls: type, path: str, table: Table) -> None:
    """Apply the table's entries for the old `path` to the class that it now names."""
    attributes = table.attributes.get(path, {})
    method_keywords = table.method_arguments(path)
    renames = {old: new for old, new in attributes.items() if ":" not in new}

    for old, new in attributes.items():
        if old in vars(cls):
            continue
        if old in renames:
            setattr(cls, old, RenamedAttribute(old, new, method_keywords.pop(old, {})))
        else:
            setattr(cls, old, AdaptedAttribute(old, new))
    if renames:
        _honor_old_overrides(cls, renames)

    constructor = "__new__" if issubclass(cls, tuple) else "__init__"
    method_keywords[constructor] = (
        _constructor_keywords(cls, renames)
        | table.arguments.get(path, {})
        | method_keywords.get(constructor, {})
    )
    for name, keywords in method_keywords.items():
        if keywords and hasattr(cls, name):
            _wrap_method(cls, name, keywords)


def _constructor_keywords(cls: type, renames: Renames) -> Renames:
    """Return the renamed attributes that are also parameters of the constructor."""
    try:
        parameters = inspect.signature(cls).parameters
    except ValueError:  # it has a built-in constructor, as most exceptions do
        return {}
    return {
        old: new
        for old, new in renames.items()
        if old not in parameters and new.partition(".")[0] in parameters
    }


def _wrap_method(cls: type, name: str, keywords: Renames) -> None:
    method = inspect.getattr_static(cls, name)
    if isinstance(method, (classmethod, staticmethod)):
        setattr(cls, name, type(method)(accept_keywords(method.__func__, keywords)))
    else:
        setattr(cls, name, accept_keywords(method, keywords))


def _honor_old_overrides(cls: Any, renames: Renames) -> None:
    """Make a subclass's definition of an old name override the new name too."""
    own_hook = vars(cls).get("__init_subclass__")

    def init_subclass(subclass: Any, /, **kwargs: Any) -> None:
        for old, new in renames.items():
            if old in vars(subclass) and new not in vars(subclass) and "." not in new:
                warn_renamed(f"{cls.__name__}.{old}", new)
                setattr(subclass, new, vars(subclass)[old])
        if own_hook is None:
            super(cls, subclass).__init_subclass__(**kwargs)
        else:
            own_hook.__func__(subclass, **kwargs)

    cls.__init_subclass__ = classmethod(init_subclass)
