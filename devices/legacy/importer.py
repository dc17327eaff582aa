"""The import hook that applies the table of moves to each module as it is imported."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from devices.legacy.classes import restore_class
from devices.legacy.keywords import accept_keywords
from devices.legacy.modules import ForwardingModule, RemovedModule
from devices.legacy.table import Table, load_table


def install() -> None:
    """Put the hook ahead of Python's own finders."""
    sys.meta_path.insert(0, _Finder(load_table()))


class _Finder:
    """Finds the modules that the table mentions, and leaves every other import alone."""

    def __init__(self, table: Table) -> None:
        self._old_modules = table.old_modules()
        self._old_packages = {name.rpartition(".")[0] for name in self._old_modules}
        self._changed = table.changed_definitions()
        self._mentioned = self._old_modules | self._old_packages | set(self._changed)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is None or name not in self._mentioned:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            forwards = name in self._old_modules
            spec.loader = _RestoringLoader(name, spec.origin, forwards, self._changed.get(name, []))
            return spec
        # A spec with no origin is a removed package's folder, kept by its `__pycache__`.
        if name in self._old_modules or name in self._old_packages:
            loader: Any = _RemovedModuleLoader()
            return ModuleSpec(name, loader, is_package=name in self._old_packages)
        return None


class _RemovedModuleLoader:
    """Makes the stand-in for a module that has no file any more."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return RemovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: its names are looked up as they are used."""


class _RestoringLoader(SourceFileLoader):
    """Runs a current module, then restores what release 1 had in it."""

    def __init__(self, name: str, file: str, forwards: bool, changed: list[str]) -> None:
        super().__init__(name, file)
        self._forwards = forwards
        self._changed = changed

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for path in self._changed:
            _restore(module, path, load_table())
        if self._forwards:
            module.__class__ = ForwardingModule


def _restore(module: ModuleType, path: str, table: Table) -> None:
    """Restore the class or function of `module` whose old path is `path`."""
    _, name = table.locate(path)
    definition = vars(module).get(name)
    if definition is None:  # a stale entry must not break the current code; the tests report it
        return
    if path in table.patches:
        definition = vars(module)[name] = resolve_name(table.patches[path])(definition)
    if isinstance(definition, type):
        restore_class(definition, path, table)
    elif path in table.arguments and path == f"{module.__name__}:{name}":
        vars(module)[name] = accept_keywords(definition, table.arguments[path])
