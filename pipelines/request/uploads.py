"""Opens a request's images as upright 8-bit sRGB."""

import io
import math
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from pipelines.errors import BadInputError
from pipelines.media.image_files import remove_alpha

# A file's bytes, or a decoded image. The latter is taken to be upright and in sRGB already.
ImageSource = bytes | Image.Image

# Pillow opens more, but some formats run other programs (EPS) or are rarely exercised.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DARK = 64  # a mask with nothing brighter is read by its alpha channel
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation.

    Pillow's `exif_transpose` rewrites every tag, and so fails on any that a camera has got wrong.
    """
    with suppress(Exception):
        orientation = image.getexif()[ExifTags.Base.Orientation]
        return image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    return image


def require_total(files: list[bytes], megapixels: int, field: str) -> None:
    """Refuse files whose headers add up to more than so many megapixels."""
    pixels = 0
    for data in files:
        with suppress(Exception):  # a damaged file is refused later, with its cause
            pixels += math.prod(Image.open(io.BytesIO(data), formats=_FORMATS).size)
    if pixels > megapixels * 10**6:
        raise BadInputError(field, f"must have at most {megapixels} megapixels in all")


def decode(data: ImageSource, field: str, megapixels: int) -> Image.Image:
    """Return an upright image in its own mode, or raise `BadInputError` for the field."""
    too_large = BadInputError(field, f"must have at most {megapixels} megapixels")
    if isinstance(data, Image.Image):
        if data.width * data.height > megapixels * 10**6:
            raise too_large
        if not data.width or not data.height:
            raise BadInputError(field, "must not be empty")
        return data
    formats = f"must be a picture in {', '.join(_FORMATS)}"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= megapixels * 10**6:
            image.load()
            return _upright(image)
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        raise BadInputError(field, formats) from None
    except Exception as error:  # decoders raise many types on damaged files
        raise BadInputError(field, f"is damaged ({error}); it {formats}") from None
    raise too_large


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit and floating-point grays, which Pillow's `convert` would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image) * 255.0 if image.mode == "F" else np.asarray(image) / 257
    return Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))


def _to_rgb_or_rgba(image: Image.Image) -> Image.Image:
    """Return a copy in RGB, or in RGBA where the image has transparency."""
    image = _to_eight_bits(image)
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if not profile or image.mode not in ("RGB", "RGBA", "CMYK"):
        return image
    mode = "RGB" if image.mode == "CMYK" else image.mode
    srgb = ImageCms.createProfile("sRGB")
    with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode)
        if converted is not None:
            converted.info = image.info
            return converted
    return image


def open_image(data: ImageSource, megapixels: int, field: str = "image") -> Image.Image:
    """Return a new image in RGB, or in RGBA where the source has transparency."""
    image = decode(data, field, megapixels)
    if not isinstance(data, Image.Image):
        image = _to_srgb(image)
    return _to_rgb_or_rgba(image)


def open_mask(data: ImageSource, megapixels: int) -> Image.Image:
    """Return a grayscale mask.

    Any bright color marks as white does, and so do dark strokes on a transparent layer.
    """
    image = _to_rgb_or_rgba(decode(data, "mask", megapixels))
    levels = np.asarray(remove_alpha(image, "black")).max(axis=2)
    if image.mode == "RGBA" and levels.max() < _DARK:
        alpha = np.asarray(image.getchannel("A"))
        if alpha.min() != alpha.max():
            levels = alpha
    return Image.fromarray(levels)


def to_file(image: Image.Image) -> bytes:
    """Encode a decoded image, quickly, as a file that opens to the same pixels."""
    if image.mode != "L" or image.has_transparency_data:
        image = _to_rgb_or_rgba(image)
    # Only the pixels: a profile or an orientation would be applied a second time.
    bare = Image.frombytes(image.mode, image.size, image.tobytes())
    file = io.BytesIO()
    bare.save(file, "tiff")
    return file.getvalue()
