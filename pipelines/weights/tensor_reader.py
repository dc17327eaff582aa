"""One lazy, memory-mapped view of stored tensors, whatever their file's format."""

from pathlib import Path

import torch
from torch import Tensor

from devices.memory.mmap_files import map_file
from devices.quant.tensor import QuantizedTensor, WeightData, to_dense
from pipelines.formats.index import BLOCKS, TensorInfo

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class TensorReader:
    def __init__(self) -> None:
        self._mapped: dict[Path, Tensor] = {}

    def raw(self, stored: TensorInfo, itemsize: int = 1) -> Tensor:
        """Its bytes, at an address where they can be viewed as items of that size."""
        if stored.path not in self._mapped:
            self._mapped[stored.path] = map_file(stored.path)
        offset = stored.extent.offset
        data = self._mapped[stored.path][offset : offset + stored.extent.size]
        return data.clone() if offset % itemsize else data  # older writers do not align their data

    def read(self, stored: TensorInfo) -> WeightData:
        stored.require_readable()
        scale = None
        if stored.scale is not None:
            scale = (
                to_dense(self.read(stored.scale)).float().flatten().expand(stored.shape[0]).clone()
            )
        if not stored.values:
            return torch.empty(stored.shape)
        if stored.dtype not in FLOATS:
            blocks = self.raw(stored).view(-1, BLOCKS[stored.dtype][1])
            return QuantizedTensor(stored.dtype, blocks, stored.shape or (1,), scale)
        dtype, stride = FLOATS[stored.dtype], stored.extent.stride
        data = self.raw(stored, dtype.itemsize).view(dtype)
        tensor = (
            data.view(stored.shape) if stride is None else data.as_strided(stored.shape, stride)
        )
        return tensor if scale is None else tensor * scale.view(-1, *[1] * (tensor.ndim - 1))
