"""Opens a weights file by its content, whatever it is called, and says what is wrong with it.

Headers are read, never mapped: a mapped file that `cp` truncates kills the process with SIGBUS.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipelines.errors import DownloadingError, ModelError, one_line
from pipelines.formats.config_file import read_json as read_json
from pipelines.formats.downloads import download_marker
from pipelines.formats.gguf_file import read_gguf
from pipelines.formats.index import FLOATS, CheckpointIndex, TensorInfo
from pipelines.formats.pickle_file import read_pickle
from pipelines.formats.quantization import detect_quantization
from pipelines.formats.safetensors_file import read_safetensors

# What people often have in place of a model, by its first bytes.
_WRONG_FILES = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<!doctype": "it is a web page, probably saved in place of the download",
    b"<html": "it is a web page, probably saved in place of the download",
}
_SHARD = re.compile(r"(?P<stem>.*-)[0-9]{5}(?P<ending>-of-(?P<count>[0-9]{5})\..+)", re.IGNORECASE)


def _read_file(path: Path) -> CheckpointIndex:
    try:
        if marker := download_marker(path):
            raise DownloadingError(f"{path}: it is still downloading, as {marker} is beside it")
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
    for magic, cause in _WRONG_FILES.items():
        if start.lstrip().lower().startswith(magic):
            raise ModelError(f"{path}: {cause}")
    zipped = start.startswith(b"PK\x03\x04")
    try:
        if start.startswith(b"GGUF"):
            return read_gguf(path)
        if start[8:9] == b"{" and start[5:8] == bytes(3):  # a length, then a JSON object
            return read_safetensors(path)
        if zipped or start.startswith(b"\x80"):
            return CheckpointIndex(path, read_pickle(path, zipped=zipped))
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = one_line(error)
        raise ModelError(f"{path}: truncated, damaged or not a model file ({cause})") from error
    cause = "it is not a safetensors file, a GGUF file or a checkpoint"
    raise ModelError(f"{path}: {cause if start else 'the file is empty'}")


def shard_names(name: str) -> list[str]:
    """Return the names of all the shards in the set that this file belongs to."""
    shard = _SHARD.fullmatch(name)
    if not shard or not int(shard["count"]):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}{number:05}{shard['ending']}" for number in numbers]


def shards_of(path: Path) -> Sequence[str]:
    """Return the names of the files that hold the weights, given a shard or an index of shards."""
    if not path.name.lower().endswith(".index.json"):
        return shard_names(path.name)
    listed = read_json(path).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise ModelError(f"{path}: it lists no shards")
    return sorted({Path(str(name)).name for name in listed.values()})


def read_header(path: Path) -> CheckpointIndex:
    """Return a checkpoint's index. Any one shard, or the shards' index, stands for them all."""
    shards = [_read_file(path.parent / name) for name in shards_of(path)]
    tensors = {name: stored for shard in shards for name, stored in shard.tensors.items()}
    return detect_quantization(replace(shards[0], tensors=tensors))


def read_number(stored: TensorInfo) -> float:
    """Return the value of a tensor that holds one float."""
    if stored.values == 1 and stored.dtype in FLOATS:
        with stored.path.open("rb") as file:
            file.seek(stored.extent.offset)
            content = file.read(stored.nbytes)
        if len(content) == stored.nbytes:
            if stored.dtype == "BF16":  # the upper half of an fp32
                content = bytes(2) + content
            return float(np.frombuffer(content, f"<f{len(content)}")[0])
    raise ModelError(f"{stored.path}: tensor {stored.name!r} is not one number")
