"""Converts an image of any depth, mode and color profile to 8-bit sRGB."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

from pipelines.media.strips import map_strips, strips

# A 32-bit file does not say which level is white. Programs write one of these.
_INTEGER_WHITES = (2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_FLOAT_WHITES = (1, 2**8 - 1, 2**16 - 1)
_FLOAT_HEADROOM = 4  # highlights and ringing go above white
_TIFF_UNSIGNED = (1,)
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}  # any other is RGB


def _is_unsigned(image: Image.Image) -> bool:
    """Say whether this is a TIFF of unsigned 32-bit integers, which Pillow reads as signed."""
    tags = getattr(image, "tag_v2", None)
    if tags is None or image.mode != "I":
        return False
    return bool(tags.get(ExifTags.Base.SampleFormat, _TIFF_UNSIGNED) == _TIFF_UNSIGNED)


def _levels(strip: Image.Image, unsigned: bool) -> NDArray[np.generic]:
    levels = np.asarray(strip)
    return levels.view(np.uint32) if unsigned else levels


def white_level(image: Image.Image) -> float:
    """Return the level of white in a 16-bit, 32-bit or floating-point gray image."""
    if image.mode.startswith("I;16"):
        return 2**16 - 1
    unsigned = _is_unsigned(image)
    brightest = max(
        float(np.nan_to_num(_levels(strip, unsigned), posinf=0).max()) for strip in strips(image)
    )
    if image.mode == "I":
        return next(white for white in _INTEGER_WHITES if brightest <= white)
    fitting = (white for white in _FLOAT_WHITES if brightest <= white * _FLOAT_HEADROOM)
    return next(fitting, brightest)


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deeper grays, which Pillow's `convert` would clip. Other images pass through."""
    if not image.mode.startswith(("I", "F")):
        return image
    white = white_level(image)
    unsigned = _is_unsigned(image)

    def scale(strip: Image.Image) -> Image.Image:
        levels = np.nan_to_num(_levels(strip, unsigned)).clip(0, None).astype(np.float64)
        return Image.fromarray((levels * 255 / white).round().clip(0, 255).astype(np.uint8))

    scaled = map_strips(image, "L", scale)
    # A transparent level would now stand for another gray.
    scaled.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return scaled


def to_rgb_or_rgba(image: Image.Image) -> Image.Image:
    """Return a copy in RGB, or in RGBA where the image has transparency."""
    image = to_eight_bits(image)
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Return a copy of an 8-bit image in RGB or RGBA, converted from its color profile.

    Raise `PyCMSError` if the profile is damaged, or is for another color space.
    """
    profile_mode = _PROFILE_MODES.get(image.mode, "RGB")
    srgb = ImageCms.createProfile("sRGB")
    transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, profile_mode, "RGB")
    has_alpha = image.has_transparency_data

    def convert(strip: Image.Image) -> Image.Image:
        if not has_alpha:
            return transform.apply(strip.convert(profile_mode))
        strip = strip.convert("RGBA")
        converted = transform.apply(strip.convert(profile_mode))
        converted.putalpha(strip.getchannel("A"))
        return converted

    result = map_strips(image, "RGBA" if has_alpha else "RGB", convert)
    result.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return result
