"""Reads a GGUF file's header. The `gguf` package's reader takes seconds over a vocabulary."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from pipelines.formats.index import BLOCKS, CheckpointIndex, Extent, TensorInfo, byte_size

ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI-GGUF recuts UNet tensors into rows of 256
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by GGUFValueType


@dataclass(frozen=True)
class Field:
    value: Any
    kind: GGUFValueType
    item_kind: GGUFValueType | None = None


class _Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self.content, self.at = content, 0

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start, self.at = self.at, self.at + count * struct.calcsize(f"<{code}")
        if self.at > len(self.content):
            raise ValueError("its header ends early")
        return struct.unpack_from(f"<{count}{code}", self.content, start)

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def text(self) -> str:
        return bytes(self.numbers("s", self.number("Q"))[0]).decode(errors="replace")

    def values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(_NUMBERS[kind], count))

    def field(self) -> Field:
        kind = GGUFValueType(self.number("I"))
        if kind != GGUFValueType.ARRAY:
            return Field(self.values(kind, 1)[0], kind)
        item_kind = GGUFValueType(self.number("I"))
        return Field(self.values(item_kind, self.number("Q")), kind, item_kind)


@contextmanager
def _past_the_fields(path: Path) -> Iterator[tuple[_Cursor, dict[str, Field], int]]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        cursor = _Cursor(content)
        if (version := cursor.numbers("I", 2)[1]) not in (2, 3):
            raise ValueError(f"GGUF version {version}; little-endian 2 and 3 are supported")
        tensor_count, field_count = cursor.numbers("Q", 2)
        yield cursor, {cursor.text(): cursor.field() for _ in range(field_count)}, tensor_count


def read_fields(path: Path) -> dict[str, Field]:
    with _past_the_fields(path) as (_, fields, _):
        return fields


def read_gguf(path: Path) -> CheckpointIndex:
    with _past_the_fields(path) as (cursor, fields, count):
        listed: list[tuple[Any, ...]] = [
            (cursor.text(), cursor.numbers("Q", cursor.number("I")), *map(cursor.number, "IQ"))
            for _ in range(count)
        ]
        file_size = len(cursor.content)
    stated = {key: field.value for key, field in fields.items()}
    start = cursor.at + -cursor.at % stated.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    tensors = {}
    for name, sides, kind, offset in listed:
        dtype = GGMLQuantizationType(kind).name
        values = TensorInfo(path, name, sides, dtype).values
        shape = tuple(stated.get(ORIGINAL_SHAPE + name, sides[::-1]))
        extent = Extent(start + offset, byte_size(dtype, values))
        tensors[name] = TensorInfo(path, name, shape, dtype, extent)
        if tensors[name].values != values or values % BLOCKS[dtype][0]:
            raise ValueError(f"the shape of {name!r} does not fit its data")
        if extent.size and extent.offset + extent.size > file_size:
            raise ValueError(f"it ends before {name!r} does")
    metadata = {key: str(value) for key, value in stated.items() if not isinstance(value, list)}
    return CheckpointIndex(path, tensors, metadata, gguf=True)
