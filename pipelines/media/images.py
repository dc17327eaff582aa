"""Between Pillow's pictures and tensors."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipelines.tasks import Canvas

Size = tuple[int, int]  # width, height


def to_tensor(picture: Image.Image) -> Tensor:
    """[1, channels, height, width], in [0, 1]."""
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)[None] / 255


def to_image(tensor: Tensor) -> Image.Image:
    levels = tensor[0].mul(255).round_().clamp_(0, 255).byte()
    return Image.fromarray(levels.permute(1, 2, 0).numpy())


def resized(picture: Image.Image, size: Size) -> Image.Image:
    return picture.resize(size, Image.Resampling.LANCZOS)


def paste_onto_canvas(canvas: Canvas, picture: Image.Image) -> Image.Image:
    left, top, right, bottom = canvas.box
    whole = (
        Image.new(picture.mode, canvas.size)
        if canvas.image is None
        else Image.fromarray(canvas.image)
    )
    mask = None if canvas.mask is None else Image.fromarray(canvas.mask)
    whole.paste(resized(picture, (right - left, bottom - top)), (left, top), mask)
    return whole
