"""Module types that forward release 1's top-level names to where they are now."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from devices.legacy.keywords import accept_keywords
from devices.legacy.table import load_table
from devices.legacy.warning import warn_renamed

# By module and current name: the values that assignments to an old name have replaced.
_REPLACED: defaultdict[tuple[ModuleType, str], list[Any]] = defaultdict(list)


class ForwardingModule(ModuleType):
    """A module that still exists, though some of its names have moved or been renamed.

    Assignments are forwarded too, so patching an old name reaches the code that reads the new one.
    Deleting an old name undoes the last such assignment, which is how pytest and mock end a patch.
    """

    def __getattr__(self, name: str) -> Any:
        target = self._target(name)
        if target is None or not hasattr(*target):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, new_name = target
        warn_renamed(f"{self.__name__}.{name}", f"{module.__name__}.{new_name}")
        value = getattr(module, new_name)
        path = f"{self.__name__}:{name}"
        if path in load_table().arguments and not isinstance(value, type):
            return _with_old_keywords(value, path)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if target := self._target(name):
            if hasattr(*target):
                _REPLACED[target].append(getattr(*target))
            setattr(*target, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        target = self._target(name)
        if target is None:
            super().__delattr__(name)
        elif _REPLACED[target]:
            setattr(*target, _REPLACED[target].pop())
        else:
            delattr(*target)

    def _target(self, name: str) -> tuple[ModuleType, str] | None:
        """Return the module and name that `name` stands for, or None if it is not an old name."""
        if name.startswith("__") or name in vars(self):
            return None
        module, new_name = load_table().locate(f"{self.__name__}:{name}")
        if (module, new_name) == (self.__name__, name):
            return None
        # `from package import submodule` asks for an attribute first. Forwarding that could bring
        # torch into a process that must not have it.
        if PathFinder.find_spec(name, vars(self).get("__path__", [])):
            return None
        return import_module(module), new_name


class RemovedModule(ForwardingModule):
    """Stands for a module or package that no longer exists."""

    @property
    def __all__(self) -> list[str]:
        table = load_table()
        prefix = f"{self.__name__}:"
        names = {path.removeprefix(prefix) for path in table.names if path.startswith(prefix)}
        if self.__name__ in table.modules:
            names.update(vars(import_module(table.modules[self.__name__])))
        return sorted(name for name in names if not name.startswith("_"))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.__all__]


@cache
def _with_old_keywords(function: Callable[..., Any], path: str) -> Callable[..., Any]:
    """Wrap a function for its old path alone, so that current callers pay nothing."""
    wrapper = accept_keywords(function, load_table().arguments[path])
    # pickle finds a function by these, and insists on finding the same object.
    wrapper.__module__, wrapper.__qualname__ = path.split(":")
    return wrapper
