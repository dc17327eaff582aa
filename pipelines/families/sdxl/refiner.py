"""SDXL's refiner: the second encoder alone, and an aesthetic score in place of the target size."""

import torch

from pipelines.families.base import Inputs
from pipelines.families.sdxl.model import DENOISER, condition

__all__ = ["DENOISER", "condition", "size_inputs"]


def size_inputs(width: int, height: int, negative: bool) -> Inputs:
    return {"sizes": torch.tensor([[height, width, 0, 0, 2.5 if negative else 6.0]])}
