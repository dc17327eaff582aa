"""Enlarges a picture, with the upscaler model or by resampling."""

from PIL import Image
from torch.nn import functional

from pipelines.engine.calls import Work
from pipelines.generate import tiling
from pipelines.loading.aux_models import PlacedUpscaler
from pipelines.loading.pipeline import Pipeline
from pipelines.media.images import Size, resized, to_image, to_tensor
from pipelines.tasks import LANCZOS, NEAREST, NamedFile

_CELL = 4  # the x2 and x1 nets fold blocks of up to 4x4 pixels, which a tile must not cut
_FILTERS = {LANCZOS: Image.Resampling.LANCZOS, NEAREST: Image.Resampling.NEAREST}

Method = PlacedUpscaler | Image.Resampling | None


def select_upscaler(pipeline: Pipeline, name: str, file: NamedFile | None) -> Method:
    """It may load the file, so it belongs on a host thread."""
    return (
        pipeline.aux_models.upscalers.get(file) if file else _FILTERS.get(name, pipeline.upscaler)
    )


def _through_model(upscaler: PlacedUpscaler, picture: Image.Image) -> Work[Image.Image]:
    width, height = picture.size
    margins = (0, -width % _CELL, 0, -height % _CELL)
    padded = functional.pad(to_tensor(picture), margins, mode="replicate")
    tiles = tiling.Tiling(_CELL, _CELL * upscaler.scale, tile=80, overlap=16)
    enlarged = yield from tiling.apply(upscaler.stage, padded, tiles, tiled=True)
    yield []
    return to_image(enlarged[..., : height * upscaler.scale, : width * upscaler.scale])


def upscale_image(
    upscaler: Method, picture: Image.Image, size: Size, repeats: int = 1
) -> Work[Image.Image]:
    """Apply the model `repeats` times, then resample to exactly `size`."""
    yield []
    if not isinstance(upscaler, PlacedUpscaler):
        return resized(picture, size) if upscaler is None else picture.resize(size, upscaler)
    colours = picture.convert("RGB")
    for _ in range(repeats):
        colours = yield from _through_model(upscaler, colours)
    result = resized(colours, size)
    if picture.mode == "RGBA":
        result.putalpha(resized(picture.getchannel("A"), size))
    return result
