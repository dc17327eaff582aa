"""Reads a safetensors file's header. The library maps the file, and hides where its tensors lie."""

import json
import math
import os
from pathlib import Path
from typing import IO, Any

from pipelines.formats.index import CheckpointIndex, Extent, TensorInfo

_MAX_HEADER_BYTES = 100_000_000  # the format's limit
_DTYPES_BY_BITS = {
    4: ("F4",),
    6: ("F6_E2M3", "F6_E3M2"),
    8: ("BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"),
    16: ("U16", "I16", "F16", "BF16"),
    32: ("U32", "I32", "F32"),
    64: ("U64", "I64", "F64", "C64"),
}
_BITS = {dtype: bits for bits, dtypes in _DTYPES_BY_BITS.items() for dtype in dtypes}


def read_header_bytes(file: IO[bytes]) -> bytes:
    """Return the JSON text at the start of a file. Raise `ValueError` if it is not all there."""
    size = int.from_bytes(file.read(8), "little")
    if size > _MAX_HEADER_BYTES:
        raise ValueError("its header is too large")
    header = file.read(size)
    if len(header) < size:
        raise ValueError("its header ends early")
    return header


def _tensor_info(path: Path, name: str, entry: dict[str, Any], data_start: int) -> TensorInfo:
    start, end = entry["data_offsets"]
    shape, dtype = entry["shape"], entry["dtype"]
    if dtype not in _BITS:
        raise ValueError(f"the type of {name!r} is unknown")
    numbers = (start, end, *shape)
    are_sizes = all(type(number) is int and 0 <= number < 2**63 for number in numbers)
    is_shape = isinstance(shape, list) and are_sizes
    if not is_shape or math.prod(shape) * _BITS[dtype] != 8 * (end - start):
        raise ValueError(f"the shape of {name!r} does not fit its data")
    return TensorInfo(path, name, tuple(shape), dtype, Extent(data_start + start, end - start))


def read_safetensors(path: Path) -> CheckpointIndex:
    """Return a file's index. A damaged file may raise any exception."""
    with path.open("rb") as file:
        entries = json.loads(read_header_bytes(file).decode())
        data_start = file.tell()
        file_size = os.fstat(file.fileno()).st_size
    metadata = entries.pop("__metadata__", None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")
    tensors = {name: _tensor_info(path, name, entry, data_start) for name, entry in entries.items()}
    position = data_start
    for stored in sorted(tensors.values(), key=lambda each: (each.extent.offset, each.extent.size)):
        if stored.extent.offset != position:
            raise ValueError(f"the data of {stored.name!r} is misplaced")
        position += stored.extent.size
    if position != file_size:
        raise ValueError(f"it has {file_size} bytes, and its header describes {position}")
    return CheckpointIndex(path, tensors, metadata)
