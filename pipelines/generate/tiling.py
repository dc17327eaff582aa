"""Runs a picture-to-picture network whole, or in overlapping tiles that fade into each other."""

import logging
import math
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from devices.errors import OutOfMemoryError
from pipelines.engine.calls import ForwardCall, Stage, Work, require_finite

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tiling:
    """Sizes are in cells. A cell is `cell_in` pixels of the input and `cell_out` of the output."""

    cell_in: int
    cell_out: int
    tile: int
    overlap: int
    smallest_tile: int = 16


def _spans(length: int, tile: int, overlap: int) -> list[tuple[int, int]]:
    """The fewest equal tiles that cover the length."""
    if length <= tile:
        return [(0, length)]
    count = math.ceil((length - overlap) / (tile - overlap))
    size = math.ceil((length - overlap) / count) + overlap
    starts = [i * (length - size) // (count - 1) for i in range(count)]
    return [(start, start + size) for start in starts]


def _fade(span: tuple[int, int], length: int, overlap: int, cell: int) -> Tensor:
    """Weights along one axis: nothing near a cut, where the network saw padding, then a ramp."""
    distance = (torch.arange((span[1] - span[0]) * cell) + 0.5) / (overlap * cell)
    rising = ((distance - 0.375) * 4).clamp(0, 1)
    weights = rising if span[0] > 0 else torch.ones_like(rising)
    return weights * rising.flip(0) if span[1] < length else weights


def _in_tiles(stage: Stage, x: Tensor, tiling: Tiling, tile: int) -> Work[Tensor]:
    before, after = tiling.cell_in, tiling.cell_out
    height, width = x.shape[2] // before, x.shape[3] // before
    overlap = min(tiling.overlap, tile // 2)
    result, coverage = None, torch.zeros(height * after, width * after)
    for rows, columns in product(_spans(height, tile, overlap), _spans(width, tile, overlap)):
        (top, bottom), (left, right) = rows, columns
        piece = x[..., top * before : bottom * before, left * before : right * before]
        [(output,)] = yield [ForwardCall(stage, {"tile": piece})]
        if piece.shape == x.shape:
            return require_finite(output, stage)
        if result is None:
            result = torch.zeros(*output.shape[:2], *coverage.shape)
        weights = _fade(rows, height, overlap, after).outer(_fade(columns, width, overlap, after))
        window = slice(top * after, bottom * after), slice(left * after, right * after)
        result[..., *window] += require_finite(output, stage) * weights
        coverage[window] += weights
    assert result is not None
    return result.div_(coverage)


def apply(stage: Stage, x: Tensor, tiling: Tiling, *, tiled: bool) -> Work[Tensor]:
    """Whenever memory runs out, start again with smaller tiles."""
    whole = max(x.shape[2:]) // tiling.cell_in
    tile = min(tiling.tile, whole) if tiled else whole
    while True:
        try:
            return (yield from _in_tiles(stage, x, tiling, tile))
        except OutOfMemoryError:
            if tile <= tiling.smallest_tile:
                raise
            tile = tiling.tile if tile > tiling.tile else max(tile // 2, tiling.smallest_tile)
            log.warning("%s lacks memory on %s; using smaller tiles", stage.name, stage.device)
