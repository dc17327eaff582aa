"""Steering by ControlNets: their hints, and their residuals as inputs for the denoiser."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipelines.engine.calls import ForwardCall, Outputs, Work, require_finite
from pipelines.loading.aux_models import ControlNet
from pipelines.media.images import Size, resized, to_tensor
from pipelines.specs.model import ModelSpec
from pipelines.tasks import Control

Row = dict[str, Any]


@dataclass(frozen=True)
class ControlInput:
    """One ControlNet, at one size."""

    network: ControlNet
    control: Control
    inputs: dict[str, Tensor]

    def acts(self, step: int, steps: int) -> bool:
        return self.control.start <= step / steps and (step + 1) / steps <= self.control.end + 1e-9


def hint_image(control: Control, size: Size) -> Image.Image:
    """Edges are found at the size that is drawn, so that they are one pixel wide there."""
    picture = resized(Image.fromarray(control.image), size)
    if control.canny is None:
        return picture
    import cv2  # most workers never need it

    return Image.fromarray(cv2.Canny(np.asarray(picture), *control.canny)).convert("RGB")


def prepare(
    network: ControlNet, control: Control, size: Size, encode: Callable[[Tensor], Work[Tensor]]
) -> Work[ControlInput]:
    yield []
    hint, config = to_tensor(hint_image(control, size)), network.config
    if "conditioning_embedding_channels" in config:
        hint = hint * 2 - 1
    elif "num_single_layers" in config:
        hint = yield from encode(hint)
    mode = {} if control.mode is None else {"mode": torch.tensor([[control.mode]])}
    return ControlInput(network, control, {"hint": hint} | mode)


def _flux_blocks(network: ControlNet, model: ModelSpec) -> list[list[int]]:
    """For each residual, the blocks that it is added to. XLabs' repeat, and the others stretch."""
    spread, first = list[list[int]](), 0
    repeats = "conditioning_embedding_channels" in network.config
    for stack in ("num_layers", "num_single_layers"):
        own, theirs = network.config[stack], model.diffusion.config[stack]
        for index in range(own):
            span = math.ceil(theirs / own)
            mine = (b for b in range(theirs) if (b % own if repeats else b // span) == index)
            spread.append([first + block for block in mine])
        first += theirs
    return spread


def _as_inputs(found: Sequence[tuple[ControlInput, Outputs]], model: ModelSpec) -> Row:
    """`residual_to` lists, for each residual, the places in the denoiser that get it."""
    sums: dict[tuple[int, ...], Tensor] = {}
    for steering, outputs in found:
        places = [[i] for i in range(len(outputs))]
        if not model.family.unet:
            places = _flux_blocks(steering.network, model)
        for where, output in zip(map(tuple, places), outputs, strict=True):
            scaled = require_finite(output, steering.network.stage) * steering.control.strength
            sums[where] = sums[where] + scaled if where in sums else scaled
    residuals: Row = {f"residual_{i}": each for i, each in enumerate(sums.values())}
    return residuals | {"residual_to": tuple(sums)}


def controlnet_residuals(
    rows: list[Row], steerings: Sequence[ControlInput], model: ModelSpec, batch_cost: float
) -> Work[list[Row]]:
    """Each row's further inputs."""
    if not steerings:
        return [{} for _ in rows]
    pairs = [(each, row) for each in steerings for row in rows]
    outputs = yield [
        ForwardCall(each.network.stage, row | each.inputs, batch_cost) for each, row in pairs
    ]
    by_row = (zip(steerings, outputs[i :: len(rows)], strict=True) for i in range(len(rows)))
    return [_as_inputs(list(found), model) for found in by_row]
