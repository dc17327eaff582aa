"""Headers are read without mapping their files, and as strictly as the libraries read them."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from pipelines.errors import ModelError
from pipelines.formats import gguf_file
from pipelines.formats.reader import read_header


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("words", ["word"] * 50_000)
    writer.add_tensor("a", np.zeros(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_file_that_is_truncated_while_its_header_is_read_is_an_error(tmp_path, monkeypatch):
    path = tmp_path / "a"
    write_gguf(path)
    read_field = gguf_file._Cursor.field

    def truncate_and_read(cursor):
        path.write_bytes(b"")
        return read_field(cursor)

    monkeypatch.setattr(gguf_file._Cursor, "field", truncate_and_read)
    with pytest.raises(ModelError, match="header ends early"):
        read_header(path)


@pytest.mark.parametrize("kind", ["safetensors", "zip", "legacy"])
def test_no_other_format_is_mapped(kind, tmp_path, monkeypatch):
    tensors = {"a": torch.zeros(3)}
    if kind == "safetensors":
        save_file(tensors, tmp_path / "a")
    else:
        torch.save(tensors, tmp_path / "a", _use_new_zipfile_serialization=kind == "zip")
    monkeypatch.delattr("mmap.mmap")
    assert read_header(tmp_path / "a")["a"].shape == (3,)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [3]},
        {"shape": [-1, -2]},
        {"shape": [2.0]},
        {"dtype": "F31"},
        {"data_offsets": [4, 12]},
        {"data_offsets": [12, 20]},
        {"shape": [1], "data_offsets": [8, 12]},
    ],
)
def test_a_safetensors_header_that_the_library_refuses_is_refused(change, tmp_path):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": first, "b": first | {"data_offsets": [8, 16]} | change}).encode()
    (tmp_path / "a").write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
    with pytest.raises(SafetensorError):
        safe_open(tmp_path / "a", "numpy")
    with pytest.raises(ModelError, match="damaged"):
        read_header(tmp_path / "a")
