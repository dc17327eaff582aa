"""Reads the table of moves. `moves.toml` describes its sections."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

Renames = dict[str, str]


@dataclass(frozen=True)
class Table:
    """Where release 1's names are now. A path is written `module:Name`."""

    modules: Renames = field(default_factory=dict)
    names: Renames = field(default_factory=dict)
    attributes: dict[str, Renames] = field(default_factory=dict)
    arguments: dict[str, Renames] = field(default_factory=dict)
    patches: Renames = field(default_factory=dict)

    def locate(self, path: str) -> tuple[str, str]:
        """Return the current module and name of an old path."""
        if path in self.names:
            module, name = self.names[path].split(":")
            return module, name
        module, name = path.split(":")
        return self.modules.get(module, module), name

    def old_modules(self) -> set[str]:
        """Return the old modules from which any name has gone."""
        return set(self.modules) | {path.partition(":")[0] for path in self.names}

    def changed_definitions(self) -> dict[str, list[str]]:
        """Return the old paths of classes and functions that changed inside, by current module."""
        paths = {*self.attributes, *self.patches}
        for path in self.arguments:
            module, name = path.split(":")
            paths.add(f"{module}:{name.partition('.')[0]}")
        by_module: dict[str, list[str]] = {}
        for path in sorted(paths):
            by_module.setdefault(self.locate(path)[0], []).append(path)
        return by_module

    def method_arguments(self, class_path: str) -> dict[str, Renames]:
        """Return the renamed keywords of a class's methods, by the method's old name."""
        prefix = f"{class_path}."
        return {
            path.removeprefix(prefix): renames
            for path, renames in self.arguments.items()
            if path.startswith(prefix)
        }


@cache
def load_table() -> Table:
    """Read the table, once in each process."""
    text = Path(__file__).with_name("moves.toml").read_text(encoding="utf-8")
    return Table(**tomllib.loads(text))
