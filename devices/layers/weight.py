"""A weight that stays in its file's type, and is dequantized or upcast each time it is used."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from devices.device import Residency
from devices.layers import mmap_files
from devices.quant.tensor import QuantizedTensor, WeightData, bytes_of, tensors_of

_ROW_ALIGNMENT = 64  # chunks of a multiple of this many rows suit the matmul kernels


@dataclass(frozen=True)
class WeightStorage:
    """How one module's weights are kept."""

    upload: Callable[[Tensor], Tensor] = lambda tensor: tensor  # in the tensor's own dtype
    download: Callable[[Tensor], Tensor] = lambda tensor: tensor
    dtype: torch.dtype = torch.float32  # in which the module computes
    upcast_once: bool = True  # dense weights may be kept in that dtype, though they grow
    residency: Residency = "device"
    chunk_values: int = 2**22  # how many values are dequantized at a time
    # The back end's linear layer on a weight as it is stored. It returns None if it cannot.
    product: Callable[[Tensor, WeightData, Tensor | None], Tensor | None] | None = None
    dequantize: Callable[[WeightData, torch.dtype], Tensor] = lambda values, dtype: values.to(dtype)

    def converts_once(self, stored: WeightData) -> bool:
        """Say whether a weight is cast to the compute dtype at loading, and not at each use."""
        if isinstance(stored, QuantizedTensor) or self.residency != "device":
            return False
        return self.upcast_once or stored.itemsize >= self.dtype.itemsize


class StoredWeight:
    """One weight as stored, with its copy on the device for as long as it has one."""

    def __init__(self, stored: WeightData, storage: WeightStorage) -> None:
        self.stored = stored
        self.storage = storage
        self._placed: WeightData | None = None
        if storage.residency == "device":
            self.load()
        elif storage.residency == "ram":
            self._fetch_pages()

    @property
    def dense_and_resident(self) -> bool:
        """Whether it is neither quantized nor offloaded."""
        return isinstance(self.stored, Tensor) and self.storage.residency == "device"

    def load(self) -> None:
        """Copy it to the device, where it stays until `drop`."""
        self._fetch_pages()
        self._placed = self._upload(self.stored)
        was_copied = bytes_of(self._placed) is not bytes_of(self.stored)
        if was_copied:
            self._release_pages()

    def drop(self) -> None:
        """Free the device's copy."""
        self._placed = None
        self._release_pages()

    def on_device(self) -> WeightData:
        """Return it in its stored type on the device, uploading it for this call if need be."""
        return self._upload(self.stored) if self._placed is None else self._placed

    def dequantize(self) -> Tensor:
        """Return all of it in the compute dtype, on the device."""
        return self.storage.dequantize(self.on_device(), self.storage.dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a linear layer: by the format's product, the back end's, or else dequantizing."""
        placed = self.on_device()
        if isinstance(placed, QuantizedTensor) and (output := placed.linear(x, bias)) is not None:
            return output
        product = self.storage.product
        if product and (output := product(x, placed, bias)) is not None:
            return output
        x = x.contiguous()
        outputs = [
            functional.linear(x, weight, None if bias is None else bias[rows])
            for rows, weight in self._dequantized_chunks(placed)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def look_up(self, rows: Tensor) -> Tensor:
        """Return an embedding's rows. Of an offloaded table, only those rows are uploaded."""
        if self._placed is not None:
            return _gather(self._placed, rows).to(self.storage.dtype)
        found = self._upload(_gather(self.stored, self.storage.download(rows)))
        self._release_pages()
        return found.to(self.storage.dtype)

    def _dequantized_chunks(self, placed: WeightData) -> Iterator[tuple[slice, Tensor]]:
        """Yield a few rows at a time in the compute dtype, so that the copy stays small."""
        if isinstance(placed, Tensor) and placed.dtype == self.storage.dtype:
            yield slice(None), placed
            return
        row_step = placed.row_step if isinstance(placed, QuantizedTensor) else 1
        alignment = math.lcm(_ROW_ALIGNMENT, row_step)
        chunks = math.ceil(math.prod(placed.shape) / self.storage.chunk_values)
        rows_per_chunk = math.ceil(placed.shape[0] / chunks / alignment) * alignment
        for start in range(0, placed.shape[0], rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            yield rows, self.storage.dequantize(placed[rows], self.storage.dtype)

    def _upload(self, values: WeightData) -> WeightData:
        if isinstance(values, QuantizedTensor):
            return values.moved(self.storage.upload)
        if values.itemsize > self.storage.dtype.itemsize:
            values = values.to(self.storage.dtype)
        return self.storage.upload(values)

    def _fetch_pages(self) -> None:
        for tensor in tensors_of(self.stored):
            mmap_files.fetch(tensor)

    def _release_pages(self) -> None:
        if self.storage.residency != "ram":
            for tensor in tensors_of(self.stored):
                mmap_files.release(tensor)


def _gather(table: WeightData, rows: Tensor) -> WeightData:
    return table.gather(rows) if isinstance(table, QuantizedTensor) else table[rows]
