"""Where a tensor lies, and a named set of them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipelines.catalog.errors import ModelError


@dataclass(frozen=True)
class Extent:
    """A strided view of a pickle file's bytes."""

    offset: int
    size: int
    stride: tuple[int, ...]


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # in safetensors' spelling
    extent: Extent | None = None  # None in a safetensors file, where the name finds it


@dataclass(frozen=True)
class Header:
    """The tensors of a file, or those under one prefix, by their names after that prefix."""

    path: Path
    tensors: dict[str, Stored]
    metadata: dict[str, str] = field(default_factory=dict)
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> Stored:
        if name not in self.tensors:
            raise ModelError(f"{self.path}: tensor {self.prefix + name!r} is missing")
        return self.tensors[name]

    def side(self, name: str, axis: int = 0) -> int:
        shape = self[name].shape
        if axis >= len(shape):
            raise ModelError(f"{self.path}: tensor {self.prefix + name!r} has shape {list(shape)}")
        return shape[axis]

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    def under(self, prefix: str) -> "Header":
        inside = {
            k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)
        }
        return replace(self, tensors=inside, prefix=self.prefix + prefix)

    def without(self, pattern: str) -> "Header":
        matches = re.compile(pattern).match
        return replace(self, tensors={k: v for k, v in self.tensors.items() if not matches(k)})

    def count(self, prefix: str) -> int:
        """How many numbered children `prefix` has, going by the highest number."""
        numbered = re.compile(re.escape(prefix) + r"([0-9]{1,3})\.")
        return max((int(m[1]) + 1 for m in map(numbered.match, self.tensors) if m), default=0)

    def refuse(self, unknown: Iterable[str]) -> None:
        if names := sorted(unknown):
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ModelError(f"{self.path}: unknown tensor {self.prefix + names[0]!r}{more}")

    @property
    def parameters(self) -> int:
        return sum(math.prod(stored.shape) for stored in self.tensors.values())
