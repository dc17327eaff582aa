"""Reads a GGUF file's header. The `gguf` package's reader takes seconds over a vocabulary."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from pipelines.formats.index import CheckpointIndex, Extent, TensorInfo, block_layout, byte_size

ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI-GGUF reshapes UNet tensors into rows of 256
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT64: "d",
}


@dataclass(frozen=True)
class Field:
    """A value of the file's metadata, with the types needed to write it again."""

    value: Any
    kind: GGUFValueType
    item_kind: GGUFValueType | None = None  # of an array


class _TensorEntry(NamedTuple):
    name: str
    dimensions: tuple[int, ...]  # the innermost first
    kind: int
    offset: int  # from the end of the header


class _Cursor:
    """Reads a header's items in order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.file_size = os.fstat(file.fileno()).st_size
        self.position = 0

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        size = count * struct.calcsize(f"<{code}")
        self.position += size
        # The first test keeps a damaged count from being allocated.
        if self.position > self.file_size or len(content := self._file.read(size)) < size:
            raise ValueError("its header ends early")
        return struct.unpack(f"<{count}{code}", content)

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def text(self) -> str:
        length = self.number("Q")
        return bytes(self.numbers("s", length)[0]).decode(errors="replace")

    def values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(_STRUCT_CODES[kind], count))

    def field(self) -> Field:
        kind = GGUFValueType(self.number("I"))
        if kind != GGUFValueType.ARRAY:
            return Field(self.values(kind, 1)[0], kind)
        item_kind = GGUFValueType(self.number("I"))
        return Field(self.values(item_kind, self.number("Q")), kind, item_kind)

    def tensor_entry(self) -> _TensorEntry:
        name = self.text()
        dimensions = self.numbers("Q", self.number("I"))
        return _TensorEntry(name, dimensions, kind=self.number("I"), offset=self.number("Q"))


@contextmanager
def _open_header(path: Path) -> Iterator[tuple[_Cursor, dict[str, Field], int]]:
    """Give a cursor at the list of tensors, the fields before it, and the number of tensors."""
    with path.open("rb") as file:
        cursor = _Cursor(file)
        _magic, version = cursor.numbers("I", 2)
        if version not in (2, 3):
            raise ValueError(f"GGUF version {version}; little-endian 2 and 3 are supported")
        tensor_count, field_count = cursor.numbers("Q", 2)
        fields = {cursor.text(): cursor.field() for _ in range(field_count)}
        yield cursor, fields, tensor_count


def read_fields(path: Path) -> dict[str, Field]:
    """Return all of a file's metadata, including arrays such as a vocabulary."""
    with _open_header(path) as (_, fields, _):
        return fields


def read_gguf(path: Path) -> CheckpointIndex:
    """Return a file's index. Raise `ValueError` if the file is damaged."""
    with _open_header(path) as (cursor, fields, tensor_count):
        entries = [cursor.tensor_entry() for _ in range(tensor_count)]
    settings = {key: field.value for key, field in fields.items()}
    padding = -cursor.position % settings.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    data_start = cursor.position + padding
    tensors = {}
    for name, dimensions, kind, offset in entries:
        dtype = GGMLQuantizationType(kind).name
        values = math.prod(dimensions)
        shape = tuple(settings.get(ORIGINAL_SHAPE + name, dimensions[::-1]))
        is_shape = all(type(side) is int and side >= 0 for side in shape)
        if not is_shape or math.prod(shape) != values or values % block_layout(dtype)[0]:
            raise ValueError(f"the shape of {name!r} does not fit its data")
        extent = Extent(data_start + offset, byte_size(dtype, values))
        if extent.size and extent.offset + extent.size > cursor.file_size:
            raise ValueError(f"it ends before {name!r} does")
        tensors[name] = TensorInfo(path, name, shape, dtype, extent)
    metadata = {key: str(value) for key, value in settings.items() if not isinstance(value, list)}
    return CheckpointIndex(path, tensors, metadata, gguf=True)
