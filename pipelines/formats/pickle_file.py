"""Reads where the tensors of a `torch.save` file lie, without torch and without running anything.

`torch.load(weights_only=True)` refuses the Lightning callbacks and configuration objects that
training checkpoints carry. Here each class or function that a file names is an inert stand-in.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pipelines.formats.index import Extent, TensorInfo

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_WRAPPERS = ("state_dict", "params_ema", "params", "string_to_param")
_SECTIONS = ("id_encoder", "lora_weights")  # of a PhotoMaker file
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


class _Inert:
    """Absorbs whatever a pickle does to an object."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def _ignore(self, *args: object) -> None: ...

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Parameters(dict[str, Any]):
    """The first textual inversions keep their vectors in a ParameterDict."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state["_parameters"])


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str
    itemsize: int
    length: int


@dataclass(frozen=True)
class _View:
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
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
    archive = zipfile.ZipFile(file)
    index = next((name for name in archive.namelist() if name.endswith("data.pkl")), None)
    if index is None:
        raise ValueError("it is a zip archive of something else")
    reader = _Reader(archive.open(index))
    content, offsets = reader.load(), {}
    for key, storage in reader.storages.items():
        entry = archive.getinfo(f"{index.removesuffix('.pkl')}/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed again after saving")
        if entry.file_size < storage.length * storage.itemsize:
            raise ValueError("a tensor's data is cut short")
        file.seek(entry.header_offset + 26)  # to the lengths of the entry's name and extra field
        offsets[key] = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return content, offsets


def _read_legacy(file: IO[bytes]) -> tuple[Any, dict[str, int]]:
    """The format before torch 1.6, in which the original ESRGAN models were saved."""
    if _Reader(file).load() != _LEGACY_MAGIC:
        raise ValueError("it is a pickle of something else")
    _Reader(file).load(), _Reader(file).load()  # the format's version, the writer's machine
    reader = _Reader(file)
    content, keys, offsets = reader.load(), _Reader(file).load(), {}
    position = file.tell()
    for key in keys:
        offsets[key] = position + 8  # each starts with its length
        position = offsets[key] + reader.storages[key].length * reader.storages[key].itemsize
    if position > file.seek(0, 2):
        raise ValueError("its data is cut short")
    return content, offsets


def read_pickle(path: Path, *, zipped: bool) -> dict[str, TensorInfo]:
    with path.open("rb") as file:
        content, offsets = (_read_zip if zipped else _read_legacy)(file)
    if not isinstance(content, dict):
        raise ValueError("it holds no table of tensors")
    content = next((content[k] for k in _WRAPPERS if isinstance(content.get(k), dict)), content)
    for section in _SECTIONS:
        if isinstance(inner := content.get(section), dict):
            content |= {f"{section}.{name}": view for name, view in inner.items()}
    tensors = {}
    for name, view in content.items():
        if isinstance(name, str) and isinstance(view, _View):
            storage, skipped = view.storage, view.start * view.storage.itemsize
            size = storage.length * storage.itemsize - skipped
            extent = Extent(offsets[storage.key] + skipped, size, tuple(view.stride))
            tensors[name] = TensorInfo(path, name, tuple(view.shape), storage.dtype, extent)
    return tensors
