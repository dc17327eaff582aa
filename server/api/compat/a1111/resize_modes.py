"""A1111's rules for fitting a source and its mask to the size that is drawn."""

import math
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from pipelines.tasks import Canvas
from server.api.compat.a1111.schemas import Img2Img
from server.api.compat.common import Fields

Size = tuple[int, int]
Box = tuple[int, int, int, int]

STRETCH, CROP, EXTEND, AS_LATENT = range(4)
_SMOOTH = Image.Resampling.LANCZOS
_STARTS = {2: "noise", 3: "zero"}


@dataclass(frozen=True)
class Framed:
    image: Image.Image
    mask: Image.Image | None = None
    region: Box | None = None  # of the source, where only a part of it is drawn
    task_changes: Fields = field(default_factory=dict)


def fitted(picture: Image.Image, size: Size, mode: int) -> Image.Image:
    if mode == CROP:
        return ImageOps.fit(picture, size, _SMOOTH)
    if mode != EXTEND:
        return picture.resize(size, _SMOOTH)
    shrink = min(size[0] / picture.width, size[1] / picture.height)
    width, height = (max(1, round(side * shrink)) for side in picture.size)
    inner = np.asarray(picture.resize((width, height), _SMOOTH))
    margins = [(spare // 2, spare - spare // 2) for spare in (size[1] - height, size[0] - width)]
    return Image.fromarray(np.pad(inner, margins + [(0, 0)] * (inner.ndim - 2), "edge"))


def centred_crop(drawn: Size, kept: Size) -> Canvas:
    left, top = ((want - have) // 2 for want, have in zip(kept, drawn, strict=True))
    return Canvas(kept, (left, top, left + drawn[0], top + drawn[1]))


def _mask(marked: Image.Image, size: Size, body: Img2Img) -> Image.Image:
    """Any transparency makes the opaque part the mask, whatever the colours."""
    if marked.mode == "RGBA" and np.asarray(alpha := marked.getchannel("A")).min() < 255:
        marked = alpha.point(lambda level: 255 * (level > 128))
    mask = Image.fromarray(np.asarray(marked.convert("RGB")).max(axis=2)).resize(
        size, Image.Resampling.BILINEAR
    )
    mask = ImageOps.invert(mask) if body.inpainting_mask_invert else mask
    across, down = (
        body.mask_blur if r is None else r for r in (body.mask_blur_x, body.mask_blur_y)
    )
    return mask.filter(ImageFilter.GaussianBlur((across, down)))


def _region(marked: Box, padding: int, whole: Size, drawn: Size) -> Box:
    """The padded box, widened to the shape that is drawn as far as the picture allows."""
    spans = [(max(0, marked[i] - padding), min(whole[i], marked[i + 2] + padding)) for i in (0, 1)]
    zoom = max((end - start) / side for (start, end), side in zip(spans, drawn, strict=True))
    edges = []
    for (start, end), side, limit in zip(spans, drawn, whole, strict=True):
        length = min(limit, max(end - start, round(side * zoom)))
        first = min(max(0, (start + end - length) // 2), limit - length)
        edges.append((first, first + length))
    return edges[0][0], edges[1][0], edges[0][1], edges[1][1]


def _filled(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """Spreads the colours around the mask into it, the nearer ones over the farther."""
    known = picture.convert("RGBA")
    known.putalpha(ImageOps.invert(mask))
    result = Image.new("RGBA", picture.size, "grey")
    for power in range(math.ceil(math.log2(max(picture.size))), 0, -1):
        coarse = tuple(math.ceil(side / 2**power) for side in picture.size)
        layer = known.resize((coarse[0], coarse[1]), Image.Resampling.BOX)
        layer.putalpha(layer.getchannel("A").point(lambda level: min(255, 8 * level)))
        result.alpha_composite(layer.resize(picture.size, Image.Resampling.BILINEAR))
    return Image.composite(result.convert("RGB"), picture, mask)


def frame(source: Image.Image, marked: Image.Image | None, size: Size, body: Img2Img) -> Framed:
    mask = marked and _mask(marked, source.size, body)
    box, region, changes = mask and mask.getbbox(), None, Fields()
    if mask and box and body.inpaint_full_res:
        region = _region(box, body.inpaint_full_res_padding, source.size, size)
        changes["canvas"] = Canvas(
            source.size, region, np.asarray(source), np.asarray(mask.crop(region))
        )
        image, mask = (fitted(each.crop(region), size, STRETCH) for each in (source, mask))
    else:
        if body.resize_mode == AS_LATENT:
            small = source.copy()
            small.thumbnail(size)  # a larger latent would only be shrunk again
            changes["latent_source"] = np.asarray(small)
        image = fitted(source, size, body.resize_mode)
        mask = (
            fitted(mask, size, body.resize_mode)
            if mask and (box or not body.inpaint_full_res)
            else None
        )
    if mask and body.inpainting_fill != 1:
        changes["masked_start"] = _STARTS.get(body.inpainting_fill, "image")
        image = _filled(image, mask)
    return Framed(image, mask, region, changes)
