"""Where a tensor lies, and a named set of them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gguf import GGML_QUANT_SIZES

from pipelines.errors import ModelError

FLOATS = ("F64", "F32", "F16", "BF16")
FP8 = ("F8_E4M3", "F8_E5M2")
QUANTIZED = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K",
             "IQ4_NL", "IQ4_XS")  # fmt: skip
# By type: the values in a block, and its bytes.
BLOCKS = {kind.name: size for kind, size in GGML_QUANT_SIZES.items()} | dict.fromkeys(FP8, (1, 1))


def byte_size(dtype: str, values: int) -> int:
    per_block, size = BLOCKS.get(dtype, (1, 1))
    return values // per_block * size


@dataclass(frozen=True)
class Extent:
    """A file's bytes. Only a pickle's can be strided."""

    offset: int
    size: int
    stride: tuple[int, ...] | None = None


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # in safetensors' spelling, or GGUF's
    extent: Extent = Extent(0, 0)
    scale: "TensorInfo | None" = None  # of scaled fp8

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.values)

    def require_readable(self) -> None:
        if self.dtype not in (known := FLOATS + FP8 + QUANTIZED):
            raise ModelError(
                f"{self.path}: tensor {self.name!r} is {self.dtype}, not one of {', '.join(known)}"
            )


@dataclass(frozen=True)
class CheckpointIndex:
    """The tensors of a file, or those under one prefix, by their names after that prefix."""

    path: Path
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str] = field(default_factory=dict)
    prefix: str = ""
    gguf: bool = False

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise ModelError(f"{self.path}: tensor {self.prefix + name!r} is missing")
        return self.tensors[name]

    def side(self, name: str, axis: int = 0) -> int:
        shape = self[name].shape
        if not -len(shape) <= axis < len(shape) or not shape[axis]:
            raise ModelError(f"{self.path}: tensor {self.prefix + name!r} has shape {list(shape)}")
        return shape[axis]

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    def under(self, prefix: str) -> "CheckpointIndex":
        inside = {
            k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)
        }
        return replace(self, tensors=inside, prefix=self.prefix + prefix)

    def inside(self, prefixes: Iterable[str]) -> "CheckpointIndex":
        """What lies under the first prefix that is in use, or else everything."""
        return self.under(next(filter(self.has, prefixes), ""))

    def without(self, pattern: str) -> "CheckpointIndex":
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
        return sum(stored.values for stored in self.tensors.values())

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.tensors.values())

    @property
    def compact(self) -> bool:
        """The file was chosen for its size, so its weights must not grow in memory."""
        return self.gguf or any(stored.dtype in FP8 for stored in self.tensors.values())
