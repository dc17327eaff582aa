"""Decodes uploaded pictures to upright 8-bit sRGB."""

import io
import math
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from pipelines.errors import BadInputError
from pipelines.media.image_files import remove_alpha

# Pillow opens more, but some formats run other programs (EPS) or are rarely exercised.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DARK = 64
_TURNS = {  # by EXIF's orientation
    orientation: Image.Transpose[name]
    for orientation, name in enumerate(
        (
            "FLIP_LEFT_RIGHT",
            "ROTATE_180",
            "FLIP_TOP_BOTTOM",
            "TRANSPOSE",
            "ROTATE_270",
            "TRANSVERSE",
            "ROTATE_90",
        ),
        2,
    )
}


def _upright(picture: Image.Image) -> Image.Image:
    """Pillow's own rewrites every tag, and so fails on any that a camera has got wrong."""
    with suppress(Exception):
        return picture.transpose(_TURNS[picture.getexif()[ExifTags.Base.Orientation]])
    return picture


def require_total(files: list[bytes], megapixels: int, field: str) -> None:
    """By their headers. Damaged ones are refused later, each with its cause."""
    pixels = 0
    for data in files:
        with suppress(Exception):
            pixels += math.prod(Image.open(io.BytesIO(data), formats=_FORMATS).size)
    if pixels > megapixels * 10**6:
        raise BadInputError(field, f"must have at most {megapixels} megapixels in all")


def decode(data: bytes, field: str, megapixels: int) -> Image.Image:
    too_large = BadInputError(field, f"must have at most {megapixels} megapixels")
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height <= megapixels * 10**6:
            picture.load()
            return _upright(picture)
    except Image.DecompressionBombError:
        pass
    except Exception as error:  # decoders raise many types on damaged files
        known = not isinstance(error, UnidentifiedImageError)
        cause = f"is damaged ({error}); it " if known else ""
        raise BadInputError(field, f"{cause}must be a picture in {', '.join(_FORMATS)}") from None
    raise too_large


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deep greys to white instead of scaling them."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    levels = np.asarray(picture) * 255.0 if picture.mode == "F" else np.asarray(picture) / 257
    return Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))


def _plain(picture: Image.Image) -> Image.Image:
    picture = _eight_bit(picture)
    return picture.convert("RGBA" if picture.has_transparency_data else "RGB")


def open_picture(data: bytes, megapixels: int, field: str = "image") -> Image.Image:
    """RGB, or RGBA where the file has transparency."""
    picture = decode(data, field, megapixels)
    if (profile := picture.info.get("icc_profile")) and picture.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            mode = "RGB" if picture.mode == "CMYK" else picture.mode
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                picture, io.BytesIO(profile), srgb, outputMode=mode
            )
            if converted is not None:
                converted.info, picture = picture.info, converted
    return _plain(picture)


def open_mask(data: bytes, megapixels: int) -> Image.Image:
    """Grey. Any bright colour marks as white does, and so do dark strokes on a clear layer."""
    picture = _plain(decode(data, "mask", megapixels))
    levels = np.asarray(remove_alpha(picture, "black")).max(axis=2)
    if picture.mode == "RGBA" and levels.max() < _DARK:
        alpha = np.asarray(picture.getchannel("A"))
        levels = alpha if alpha.min() != alpha.max() else levels
    return Image.fromarray(levels)
