"""Writes a conversion a few rows at a time, under another name until it is whole."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from devices.memory import mmap_files
from devices.quant.tensor import QuantizedTensor, bytes_of
from pipelines.convert.plan import Conversion
from pipelines.convert.quantizers import ENCODERS
from pipelines.errors import ModelError
from pipelines.formats.gguf_file import ORIGINAL_SHAPE, read_fields
from pipelines.formats.index import BLOCKS, FP8, TensorInfo
from pipelines.weights.tensor_reader import FLOATS, TensorReader

_PIECE = 2**20  # values
_DTYPES = FLOATS | dict(zip(FP8, (torch.float8_e4m3fn, torch.float8_e5m2), strict=True))
_OUTDATED_FIELDS = ("general.file_type", "general.alignment", "split.", ORIGINAL_SHAPE)


def encode(values: Tensor, kind: str) -> Tensor:
    """fp32 values, as bytes."""
    if kind in _DTYPES:
        return values.to(_DTYPES[kind]).flatten().view(torch.uint8)
    blocks = values.reshape(-1, BLOCKS[kind][0])
    if kind in ENCODERS:
        return torch.cat(ENCODERS[kind](blocks), dim=1)
    return torch.from_numpy(gguf.quantize(blocks.numpy(), gguf.GGMLQuantizationType[kind]))


def _pieces(files: TensorReader, stored: TensorInfo, kind: str) -> Iterator[Tensor]:
    if not stored.values:
        return
    if kind == stored.dtype and stored.scale is None and stored.extent.stride is None:
        for piece in files.raw(stored).split(16 * _PIECE):
            yield piece
            mmap_files.release(piece)
        return
    if kind not in _DTYPES and BLOCKS[kind][0] == 1:  # a pickle's counter
        yield files.raw(stored)[: stored.nbytes]
        return
    values = files.read(stored).reshape(stored.shape or (1,))
    step = values.row_step if isinstance(values, QuantizedTensor) else 1
    height = math.ceil(_PIECE * values.shape[0] / stored.values / step) * step
    largest = torch.finfo(_DTYPES.get(kind, torch.float16)).max  # blocks' scales are fp16
    for start in range(0, values.shape[0], height):
        rows = values[start : start + height]
        wide = rows.to(torch.float32)
        if (wide.abs().nan_to_num(0, 0) > largest).any():
            raise ModelError(
                f"{stored.path}: tensor {stored.name!r} has values too large for {kind.lower()}; "
                "give it another type with --tensor-type-rules"
            )
        yield encode(wide, kind)
        mmap_files.release(bytes_of(rows))


def _start_gguf(plan: Conversion, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()  # with no architecture named, readers go by the tensors' names
    if plan.header.gguf:  # a text encoder's fields hold its tokenizer
        for key, field in read_fields(plan.header.path).items():
            if not key.startswith(_OUTDATED_FIELDS) and field.value != []:
                writer.add_key_value(key, field.value, field.kind, field.item_kind)
    else:
        for key, text in plan.header.metadata.items():
            if key.startswith("modelspec.") and text:
                writer.add_string(key, text)
    for name, kind in plan.types.items():
        shape = plan.header[name].shape or (1,)
        if len(shape) == 5:  # ggml has four dimensions
            writer.add_array(ORIGINAL_SHAPE + name, list(shape))
            shape = (shape[0] * shape[1], *shape[2:])
        stored_as = gguf.GGMLQuantizationType[kind]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), plan.size(name), stored_as)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _start_safetensors(plan: Conversion, order: list[str], path: Path) -> None:
    """The library can only write a file from tensors that are all in memory."""
    # ComfyUI's note on quantisation would describe scales that are gone.
    stated = {k: v for k, v in plan.header.metadata.items() if k != "_quantization_metadata"}
    entries: dict[str, object] = {"__metadata__": stated} if stated else {}
    end = 0
    for name in order:
        start, end = end, end + plan.size(name)
        shape = plan.header[name].shape
        entries[name] = {"dtype": plan.types[name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)


def write(plan: Conversion, output: Path) -> None:
    unfinished, files = output.with_name(f".{output.name}.{os.getpid()}.partial"), TensorReader()
    order, alignment = list(plan.types), gguf.GGUF_DEFAULT_ALIGNMENT if plan.gguf else 1
    bar = tqdm(desc=output.name, total=sum(map(plan.size, order)), unit="B", unit_scale=True)
    try:
        if plan.gguf:
            _start_gguf(plan, unfinished)
        else:
            order.sort(key=lambda name: -BLOCKS[plan.types[name]][1])  # so that all are aligned
            _start_safetensors(plan, order, unfinished)
        with unfinished.open("ab") as file:
            file.write(bytes(-file.tell() % alignment))
            for name in order:
                for piece in _pieces(files, plan.header[name], plan.types[name]):
                    bar.update(file.write(piece.numpy().tobytes()))
                file.write(bytes(-file.tell() % alignment))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(output)
    finally:
        bar.close()
        unfinished.unlink(missing_ok=True)
