"""Identifies ESRGAN and Real-ESRGAN files."""

import math
from pathlib import Path

from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.formats.reader import read_header
from pipelines.specs.model import ComponentSpec, KeyMap, UpscalerSpec

_FOLDED_INPUTS = {3: 1, 12: 2, 48: 4}  # Real-ESRGAN's x2 and x1 nets fold pixels into channels


def _rrdb(header: CheckpointIndex) -> UpscalerSpec:
    key_map: KeyMap
    if header.has("model.1.sub."):
        key_map, first, dense = "old_esrgan", "model.0", "model.1.sub.0.RDB1.conv1.0"
        blocks = header.count("model.1.sub.") - 1
        doublings = (header.count("model.") - 5) // 3
    else:
        if header.has("RRDB_trunk."):
            key_map, trunk, dense, upward = (
                "esrgan",
                "RRDB_trunk.",
                "RRDB_trunk.0.RDB1.conv1",
                "upconv",
            )
        else:
            key_map, trunk, dense, upward = "same", "body.", "body.0.rdb1.conv1", "conv_up"
        first, blocks = "conv_first", header.count(trunk)
        doublings = sum(header.has(f"{upward}{i}.") for i in (1, 2, 3))
    fold = _FOLDED_INPUTS.get(header.side(f"{first}.weight", 1))
    if fold is None or 2**doublings < fold:
        raise ModelError(f"{header.path}: only upscalers for RGB pictures are supported")
    config = {
        "width": header.side(f"{first}.weight"),
        "growth": header.side(f"{dense}.weight"),
        "blocks": blocks,
        "doublings": doublings,
        "fold": fold,
    }
    return UpscalerSpec(
        header.path.stem, "rrdb", 2**doublings // fold, ComponentSpec(config, header, key_map)
    )


def _compact(header: CheckpointIndex) -> UpscalerSpec:
    last = header.count("body.") - 1
    scale = max(1, math.isqrt(header.side(f"body.{last}.weight") // 3))
    config = {"width": header.side("body.0.weight"), "inner": last // 2 - 1, "scale": scale}
    return UpscalerSpec(header.path.stem, "compact", scale, ComponentSpec(config, header, "same"))


def read_upscaler(header: CheckpointIndex) -> UpscalerSpec:
    if any(map(header.has, ("model.1.sub.", "RRDB_trunk.", "body.0.rdb1."))):
        return _rrdb(header)
    if "body.0.weight" in header:
        return _compact(header)
    raise ModelError(f"{header.path}: not an ESRGAN or Real-ESRGAN upscaler")


def identify_upscaler(path: Path) -> UpscalerSpec:
    return read_upscaler(read_header(path))
