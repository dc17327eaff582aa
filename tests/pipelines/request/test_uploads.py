"""Images as people really save them give the clean file's pixels."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from benchmarks.reference import psnr
from pipelines.errors import BadInputError
from pipelines.request.uploads import open_image, open_mask
from tests.support.generation import opened, photo, saved

CLEAN = photo(96, 64)
GRAY = CLEAN.convert("L")
ROTATED = Image.Exif()
ROTATED[ExifTags.Base.Orientation] = 6
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The same profile with its red and green primaries exchanged.
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
RED, GREEN, BLUE = CLEAN.split()

IMAGES = {
    "phone": (saved(CLEAN.rotate(90, expand=True), "jpeg", quality=98, exif=ROTATED), CLEAN),
    "cmyk": (saved(CLEAN.convert("CMYK"), "jpeg", quality=98), CLEAN),
    "palette": (saved(CLEAN.quantize()), CLEAN.quantize()),
    "gray": (saved(GRAY), GRAY),
    "16-bit": (saved(Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)), GRAY),
    "webp": (saved(CLEAN, "webp", lossless=True), CLEAN),
    "profile": (saved(Image.merge("RGB", (GREEN, RED, BLUE)), icc_profile=SWAPPED), CLEAN),
    "broken profile": (saved(CLEAN, icc_profile=b"nonsense"), CLEAN),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(name):
    data, expected = IMAGES[name]
    assert psnr(open_image(data, 1), expected.convert("RGB")) > 33


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_a_transparent_color_becomes_alpha(mode):
    image = Image.frombytes("L", (2, 1), bytes([0, 9])).convert(mode)
    data = saved(image, transparency=image.getpixel((1, 0)), icc_profile=SRGB)
    assert np.asarray(open_image(data, 1))[0, :, 3].tolist() == [255, 0]


@pytest.mark.parametrize(
    ("mode", "keep", "repaint"),
    [
        ("1", 0, 1),
        ("RGB", "black", "white"),
        ("RGBA", "black", "white"),
        ("RGBA", "#ffffff00", "white"),
        ("RGB", "black", "red"),
        ("RGBA", "#00000000", "black"),
        ("LA", (0, 0), (20, 255)),
        ("I;16", 0, 65535),
    ],
)
def test_masks(mode, keep, repaint):
    mask = Image.new(mode, (2, 1), keep)
    mask.paste(Image.new(mode, (1, 1), repaint), (1, 0))
    assert np.asarray(open_mask(saved(mask), 1)).tolist() == [[0, 255]]


@pytest.mark.parametrize("side", [1001, 20_000])
def test_too_many_pixels_are_refused(side):
    with pytest.raises(BadInputError, match="1 megapixels"):
        open_image(saved(Image.new("1", (side, side))), 1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["png", "tiff"])
def test_every_orientation_is_applied_once(orientation, file_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(photo(6, 4), file_format, exif=exif)
    assert np.array_equal(open_image(data, 1), ImageOps.exif_transpose(opened(data)))


def test_unreadable_exif_is_no_reason_to_refuse_an_image():
    assert open_image(saved(photo(6, 4), exif=b"Exif\0\0nonsense"), 1).size == (6, 4)
