"""One lazy, memory-mapped view of stored tensors, whatever their file's format."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from pipelines.catalog.errors import ModelError
from pipelines.catalog.stored import Stored

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Files:
    def __init__(self) -> None:
        self._opened: dict[Path, Any] = {}

    def read(self, stored: Stored) -> Tensor:
        path, extent = stored.path, stored.extent
        if stored.dtype not in FLOATS:
            raise ModelError(
                f"{path}: tensor {stored.name!r} is {stored.dtype}, not one of {', '.join(FLOATS)}"
            )
        if path not in self._opened:
            self._opened[path] = (
                torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8)
                if extent
                else safe_open(path, framework="pt")
            )
        if extent is None:
            tensor: Tensor = self._opened[path].get_tensor(stored.name)
            return tensor
        data: Tensor = self._opened[path][extent.offset : extent.offset + extent.size]
        dtype = FLOATS[stored.dtype]
        if extent.offset % dtype.itemsize:  # the legacy format does not align its data
            data = data.clone()
        return data.view(dtype).as_strided(stored.shape, extent.stride)
