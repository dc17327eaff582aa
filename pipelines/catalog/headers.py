"""Opens a weights file by its content, whatever it is called, and says what is wrong with it."""

from pathlib import Path

from safetensors import safe_open

from pipelines.catalog.errors import ModelError, one_line
from pipelines.catalog.pickles import read_pickle
from pipelines.catalog.stored import Header, Stored

_FOREIGN = {
    b"GGUF": "it is a GGUF file, and only safetensors and .ckpt files are supported",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<!doctype": "it is a web page, probably saved in place of the download",
    b"<html": "it is a web page, probably saved in place of the download",
}


def _read_safetensors(path: Path) -> Header:
    with safe_open(path, framework="numpy") as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        tensors = {
            k: Stored(path, k, tuple(v.get_shape()), v.get_dtype()) for k, v in views.items()
        }
        return Header(path, tensors, file.metadata() or {})


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
    for magic, cause in _FOREIGN.items():
        if start.lstrip().lower().startswith(magic.lower()):
            raise ModelError(f"{path}: {cause}")
    zipped = start.startswith(b"PK\x03\x04")
    try:
        if start[8:9] == b"{" and start[5:8] == bytes(3):
            return _read_safetensors(path)
        if zipped or start.startswith(b"\x80"):
            return Header(path, read_pickle(path, zipped=zipped))
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = one_line(error)
        raise ModelError(f"{path}: truncated, damaged or not a model file ({cause})") from error
    cause = "it is not a safetensors file or a checkpoint" if start else "the file is empty"
    raise ModelError(f"{path}: {cause}")
