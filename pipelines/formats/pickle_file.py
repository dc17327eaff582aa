"""Reads where the tensors of a `torch.save` file lie, without torch and without running anything.

`torch.load(weights_only=True)` refuses the Lightning callbacks and configuration objects that
training checkpoints carry. Here each class or function that a file names is an inert stand-in.
"""

import io
import os
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from pipelines.formats.index import Extent, TensorInfo

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_PICKLE_BYTES = 2**27  # the tensors' data lies outside it
_MEMO_OPCODES = ("PUT", "BINPUT", "LONG_BINPUT")
_STATE_DICT_KEYS = ("state_dict", "params_ema", "params", "string_to_param")
_NESTED_KEYS = ("id_encoder", "lora_weights")  # a PhotoMaker file has two state dicts
_STORAGES = {
    "DoubleStorage": ("F64", 8),
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
    "CharStorage": ("I8", 1),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
}


class _BoundedReader(io.BufferedReader):
    """A file whose `read` allocates no more than the file's size, whatever a pickle asks for."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self.size = os.fstat(self.fileno()).st_size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self.size))


class _Inert:
    """Absorbs whatever a pickle does to an object."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def _ignore(self, *args: object) -> None: ...

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Parameters(dict[str, Any]):
    """Stands for a ParameterDict, in which the first textual inversions keep their vectors."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state["_parameters"])


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str
    itemsize: int
    length: int

    @property
    def nbytes(self) -> int:
        return self.length * self.itemsize


@dataclass(frozen=True)
class _View:
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def lies_in_its_storage(self) -> bool:
        numbers = (self.storage.length, self.start, *self.shape, *self.stride)
        if not all(type(number) is int and number >= 0 for number in numbers):
            return False
        span = sum((side - 1) * step for side, step in zip(self.shape, self.stride, strict=True))
        if 0 in self.shape:
            return self.start <= self.storage.length
        return self.start + span < self.storage.length


def _next_pickle(file: IO[bytes]) -> bytes:
    """Read one pickle's bytes. `Unpickler` would allocate whatever length or index they state."""
    start = file.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name in _MEMO_OPCODES and cast(int, argument) > count:
            raise ValueError("its pickle refers to more objects than it has")
    end = file.tell()
    file.seek(start)
    return file.read(end - start)


class _Unpickler(pickle.Unpickler):
    """Gives a `_View` for each tensor, and an inert object for anything unknown."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(io.BytesIO(_next_pickle(file)), encoding="utf-8", errors="replace")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch.nn.modules.container", "ParameterDict":
                return _Parameters
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGES:
                return _STORAGES[name]
        return type("Inert", (_Inert,), {})

    def persistent_load(self, pid: Any) -> _Storage:
        _, kind, key, _, length = pid[:5]
        if not isinstance(kind, tuple):
            raise ValueError("it holds a type of tensor other than 16-, 32- or 64-bit floats")
        return self.storages.setdefault(key, _Storage(key, kind[0], kind[1], length))


def _read_zip(file: IO[bytes]) -> tuple[Any, dict[str, int]]:
    """Return the pickled object, and the offset of each storage in the file."""
    archive = zipfile.ZipFile(file)
    index = next((name for name in archive.namelist() if name.endswith("data.pkl")), None)
    if index is None:
        raise ValueError("it is a zip archive of something else")
    if archive.getinfo(index).file_size > _MAX_PICKLE_BYTES:
        raise ValueError("its list of tensors is too large")
    reader = _Unpickler(io.BytesIO(archive.read(index)))
    content = reader.load()
    offsets = {}
    for key, storage in reader.storages.items():
        entry = archive.getinfo(f"{index.removesuffix('.pkl')}/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed again after saving")
        if entry.file_size < storage.nbytes:
            raise ValueError("a tensor's data is cut short")
        file.seek(entry.header_offset + 26)  # to the lengths of the entry's name and extra field
        offsets[key] = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return content, offsets


def _read_legacy(file: _BoundedReader) -> tuple[Any, dict[str, int]]:
    """Do the same for the format before torch 1.6, which the original ESRGAN models have."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it is a pickle of something else")
    _Unpickler(file).load()  # the format's version
    _Unpickler(file).load()  # the writer's machine
    reader = _Unpickler(file)
    content = reader.load()
    keys = _Unpickler(file).load()
    offsets = {}
    position = file.tell()
    for key in keys:
        offsets[key] = position + 8  # each starts with its length
        position = offsets[key] + reader.storages[key].nbytes
    if position > file.size:
        raise ValueError("its data is cut short")
    return content, offsets


def _state_dict(content: Any) -> dict[Any, Any]:
    """Return the flat table of tensors that a checkpoint is or holds."""
    if not isinstance(content, dict):
        raise ValueError("it holds no table of tensors")
    for key in _STATE_DICT_KEYS:
        if isinstance(content.get(key), dict):
            content = content[key]
            break
    flat = dict(content)
    for key in _NESTED_KEYS:
        if isinstance(content.get(key), dict):
            flat |= {f"{key}.{name}": view for name, view in content[key].items()}
    return flat


def read_pickle(path: Path, *, zipped: bool) -> dict[str, TensorInfo]:
    """Return a checkpoint's tensors by name. A damaged file may raise any exception."""
    with _BoundedReader(path) as file:
        content, offsets = _read_zip(file) if zipped else _read_legacy(file)
    tensors = {}
    for name, view in _state_dict(content).items():
        if isinstance(name, str) and isinstance(view, _View):
            storage = view.storage
            if not view.lies_in_its_storage() or offsets[storage.key] + storage.nbytes > file.size:
                raise ValueError(f"the data of {name!r} is cut short")
            skipped = view.start * storage.itemsize
            size = storage.nbytes - skipped
            extent = Extent(offsets[storage.key] + skipped, size, tuple(view.stride))
            tensors[name] = TensorInfo(path, name, tuple(view.shape), storage.dtype, extent)
    return tensors
