"""A weight that keeps the form it has in its file, and is widened each time it is used."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from devices.device import Residency
from devices.memory import mmap_files
from devices.quant.tensor import QuantizedTensor, WeightData, bytes_of, tensors_of


@dataclass(frozen=True)
class WeightStorage:
    """How one module's weights are kept."""

    upload: Callable[[Tensor], Tensor] = lambda tensor: tensor  # in the tensor's own dtype
    download: Callable[[Tensor], Tensor] = lambda tensor: tensor
    dtype: torch.dtype = torch.float32  # that it computes in
    widens: bool = True  # dense weights may grow to that dtype for good
    residency: Residency = "device"
    piece: int = 2**22  # values that are widened at a time
    product: Callable[[Tensor, WeightData, Tensor | None], Tensor | None] | None = None
    dequantize: Callable[[WeightData, torch.dtype], Tensor] = lambda values, dtype: values.to(dtype)

    def converts_once(self, stored: WeightData) -> bool:
        if isinstance(stored, QuantizedTensor) or self.residency != "device":
            return False
        return self.widens or stored.itemsize >= self.dtype.itemsize


class StoredWeight:
    def __init__(self, stored: WeightData, storage: WeightStorage) -> None:
        self.stored, self.storage = stored, storage
        self._placed: WeightData | None = None
        if storage.residency == "device":
            self.load()
        elif storage.residency == "ram":
            self._fetch_pages()

    @property
    def dense_and_resident(self) -> bool:
        return isinstance(self.stored, Tensor) and self.storage.residency == "device"

    def _upload(self, values: WeightData) -> WeightData:
        if isinstance(values, QuantizedTensor):
            return values.moved(self.storage.upload)
        too_wide = values.itemsize > self.storage.dtype.itemsize
        return self.storage.upload(values.to(self.storage.dtype) if too_wide else values)

    def _fetch_pages(self) -> None:
        for tensor in tensors_of(self.stored):
            mmap_files.fetch(tensor)

    def _release_pages(self) -> None:
        if self.storage.residency != "ram":
            for tensor in tensors_of(self.stored):
                mmap_files.release(tensor)

    def load(self) -> None:
        self._fetch_pages()
        self._placed = self._upload(self.stored)
        if bytes_of(self._placed) is not bytes_of(self.stored):
            self._release_pages()

    def drop(self) -> None:
        self._placed = None
        self._release_pages()

    def on_device(self) -> WeightData:
        return self._upload(self.stored) if self._placed is None else self._placed

    def whole(self) -> Tensor:
        return self.storage.dequantize(self.on_device(), self.storage.dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        placed, product = self.on_device(), self.storage.product
        if isinstance(placed, QuantizedTensor) and (output := placed.linear(x, bias)) is not None:
            return output
        if product and (output := product(x, placed, bias)) is not None:
            return output
        x = x.contiguous()
        outputs = [
            functional.linear(x, weight, None if bias is None else bias[rows])
            for rows, weight in self._pieces(placed)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def _pieces(self, placed: WeightData) -> Iterator[tuple[slice, Tensor]]:
        """A few rows at a time, so that the widened copy stays small."""
        if isinstance(placed, Tensor) and placed.dtype == self.storage.dtype:
            yield slice(None), placed
            return
        step = math.lcm(64, placed.row_step if isinstance(placed, QuantizedTensor) else 1)
        count = math.ceil(math.prod(placed.shape) / self.storage.piece)
        height = math.ceil(placed.shape[0] / count / step) * step
        for start in range(0, placed.shape[0], height):
            rows = slice(start, start + height)
            yield rows, self.storage.dequantize(placed[rows], self.storage.dtype)

    def look_up(self, rows: Tensor) -> Tensor:
        """A table that is not on the device is read on the host, and only the rows are sent."""
        if self._placed is not None:
            return _gather(self._placed, rows).to(self.storage.dtype)
        found = self._upload(_gather(self.stored, self.storage.download(rows)))
        self._release_pages()
        return found.to(self.storage.dtype)


def _gather(table: WeightData, rows: Tensor) -> WeightData:
    return table.gather(rows) if isinstance(table, QuantizedTensor) else table[rows]
