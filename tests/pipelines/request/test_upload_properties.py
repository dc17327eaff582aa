"""Generated and mutated files of every format and mode give an image or a named error."""

import random
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from benchmarks.reference import psnr
from pipelines.errors import BadInputError
from pipelines.request.uploads import open_image, open_mask
from tests.support.generation import photo, saved

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")  # it remarks on damaged metadata

MODES = {
    "png": "1 L LA P RGB RGBA I;16",
    "jpeg": "L RGB CMYK",
    "webp": "RGB RGBA",
    "gif": "L P",
    "bmp": "1 L P RGB",
    "tiff": "1 L LA P PA RGB RGBA CMYK YCbCr LAB I;16 I;16B I F",
    "avif": "L RGB RGBA",
}
OPTIONS = {
    "png": [{"compress_level": 0}, {}],
    "jpeg": [{"quality": 100, "subsampling": 0, "progressive": each} for each in (False, True)],
    "webp": [{"lossless": True, "exact": True}],
    "tiff": [{"compression": "tiff_adobe_deflate"}, {"compression": "tiff_lzw"}],
    "avif": [{"quality": 100, "subsampling": "4:4:4", "speed": 10, "max_threads": 1}],
}
KINDS = [(name, mode) for name, modes in MODES.items() for mode in modes.split()]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# What a camera does to an upright image when it stores it with this EXIF orientation.
STORED_AS = {
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}
DEEP_TYPES = {"I;16": ("<u2", 257), "I;16B": (">u2", 257), "I": ("i4", 257), "F": ("f4", 1 / 255)}


def generated(file_format, mode, rng):
    """Return a file with a random size and metadata, and the image that it shows."""
    clean = photo(rng.randint(8, 40), rng.randint(8, 40), seed=rng.randrange(1000))
    if mode in DEEP_TYPES:
        clean = clean.convert("L")
        dtype, factor = DEEP_TYPES[mode]
        stored = Image.fromarray((np.asarray(clean, float) * factor).astype(dtype))
    else:
        stored = clean.quantize().convert(mode) if "P" in mode else clean.convert(mode)
        if mode in ("LA", "RGBA"):
            stored.putalpha(Image.linear_gradient("L").resize(clean.size))
        clean = stored

    options = dict(rng.choice(OPTIONS.get(file_format, [{}])))
    if file_format not in ("gif", "bmp"):
        options["icc_profile"] = rng.choice([None, SRGB, SRGB[:200]])
        if orientation := rng.choice([None, *STORED_AS]):
            options["exif"] = Image.Exif()
            options["exif"][ExifTags.Base.Orientation] = orientation
            stored = stored.transpose(STORED_AS[orientation])
    return saved(stored, file_format, **options), clean


def mutated(data, rng):
    at = rng.randrange(min(len(data), rng.choice([64, 400, len(data)])))
    run = rng.choice([1, 2, 4, 32])
    return rng.choice(
        [
            data[:at],
            data[:at] + data[at + run :],
            data[:at] + rng.randbytes(run) + data[at:],
            data[:at] + rng.randbytes(run) + data[at + run :],
            data[:at] + rng.choice([b"\0", b"\xff"]) * run + data[at + run :],
        ]
    )


@cache
def sample(file_format, mode):
    if file_format == "heic":
        return Path(__file__).with_name("phone.heic").read_bytes()
    return generated(file_format, mode, random.Random(0))[0]


@pytest.mark.parametrize(("file_format", "mode"), KINDS)
def test_a_generated_file_opens_as_the_clean_image(file_format, mode):
    for seed in range(8):
        rng = random.Random(seed)
        data, clean = generated(file_format, mode, rng)
        image = open_image(data + rng.choice([b"", b"\0" * 16]), 1)
        expected = clean.convert("RGBA" if clean.has_transparency_data else "RGB")
        assert (image.mode, image.size) == (expected.mode, expected.size), seed
        assert psnr(image, expected) > 35, seed
        assert open_mask(data, 1).size == clean.size, seed


@pytest.mark.parametrize(("file_format", "mode"), [*KINDS, ("heic", "RGB")])
def test_a_mutated_file_opens_or_is_refused_by_its_field(file_format, mode):
    openers = {"image": open_image, "mask": open_mask}
    for seed, field in product(range(30), openers):
        data = mutated(sample(file_format, mode), random.Random(seed))
        try:
            image = openers[field](data, 1)
        except BadInputError as error:
            assert error.errors[0].field == field, seed
        else:
            assert image.mode in (("L",) if field == "mask" else ("RGB", "RGBA")), seed
            assert 0 < image.width * image.height <= 10**6, seed


@pytest.mark.parametrize(("file_format", "mode"), KINDS)
def test_a_file_that_is_cut_short_never_opens_as_another_image(file_format, mode):
    data = sample(file_format, mode)
    whole = open_image(data, 1)
    for length in range(len(data) - 1, 0, -len(data) // 15):
        with suppress(BadInputError):
            assert psnr(open_image(data[:length], 1), whole) > 30, length
