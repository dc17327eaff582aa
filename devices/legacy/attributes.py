"""Descriptors that stand for a class's old attributes and methods."""

from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from devices.legacy.keywords import accept_keywords
from devices.legacy.table import Renames
from devices.legacy.warning import warn_renamed


class RenamedAttribute(property):
    """Forwards an old name to the new one, which may be a dotted path.

    It is a `property` because pydantic lets no other descriptor be assigned to.
    """

    def __init__(self, old: str, new: str, keywords: Renames) -> None:
        self.old = old
        self.new = new
        self.keywords = keywords

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        subject = owner if instance is None else instance
        # An override of the old name also serves as the new one. If it has called `super()`, the
        # search must go on past it, or it would call itself.
        if override := self._deepest_override(owner):
            subject = super(override, subject)
        if instance is None and not hasattr(subject, self.new):
            return self
        value = attrgetter(self.new)(subject)
        warn_renamed(f"{owner.__name__}.{self.old}", self.new)
        return accept_keywords(value, self.keywords) if self.keywords else value

    def __set__(self, instance: Any, value: Any) -> None:
        warn_renamed(f"{type(instance).__name__}.{self.old}", self.new)
        setattr(*self._holder_and_name(instance), value)

    def __delete__(self, instance: Any) -> None:
        delattr(*self._holder_and_name(instance))

    def _deepest_override(self, owner: type) -> Any:
        """Return the last class that defines the old name before the search reaches this one."""
        override = None
        for cls in owner.__mro__:
            if vars(cls).get(self.old) is self:
                break
            if self.old in vars(cls):
                override = cls
        return override

    def _holder_and_name(self, instance: Any) -> tuple[Any, str]:
        path, _, name = self.new.rpartition(".")
        return (attrgetter(path)(instance) if path else instance), name


class AdaptedAttribute(property):
    """Stands for a removed member. Its adapter, a function or property, is imported on use."""

    def __init__(self, old: str, adapter: str) -> None:
        self.old = old
        self.adapter = adapter

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        warn_renamed(f"{owner.__name__}.{self.old}", f"what {self.adapter} uses")
        return resolve_name(self.adapter).__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        warn_renamed(f"{type(instance).__name__}.{self.old}", f"what {self.adapter} uses")
        resolve_name(self.adapter).__set__(instance, value)
