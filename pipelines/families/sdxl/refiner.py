"""SDXL's refiner: the second encoder alone, and an aesthetic score in place of the target size."""

from dataclasses import replace

import torch

from pipelines.families.base import Inputs
from pipelines.families.sdxl import model


def size_inputs(width: int, height: int, negative: bool) -> Inputs:
    """Return the original size, the crop's corner and the aesthetic score."""
    aesthetic_score = 2.5 if negative else 6.0
    return {"sizes": torch.tensor([[height, width, 0, 0, aesthetic_score]])}


MODEL = replace(model.MODEL, size_inputs=size_inputs)
