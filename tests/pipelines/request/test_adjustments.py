"""A native request is warned of whatever its task does differently."""

from dataclasses import replace

import pytest
from PIL import Image

from pipelines.checkpoints import demo
from pipelines.checkpoints.file_index import FileIndex
from pipelines.checkpoints.identify import identify
from pipelines.request.context import AdapterFiles, Limits
from pipelines.request.params import Img2Img, Img2Vid, Txt2Img, Upscale
from pipelines.request.resolve import FieldOverrides, resolve
from tests.support.generation import photo

SD1 = identify(demo.FOLDER)
ADAPTERS = AdapterFiles(controlnets=FileIndex("--controlnet-dir", (demo.FOLDER / "controlnets",)))
CLEAR = Image.new("RGBA", (64, 64))
PINNED = FieldOverrides(pinned={"cfg_scale": 2, "sampler": "euler"})


@pytest.mark.parametrize(
    ("params", "options", "warning"),
    [
        (Txt2Img(prompt="", cfg_scale=7), {"overrides": PINNED}, "cfg_scale is pinned to 2"),
        (Txt2Img(prompt="", eta=0.5), {"overrides": PINNED}, "eta was ignored"),
        (Txt2Img(prompt="", negative_prompt="a", cfg_scale=1), {}, "negative_prompt was ignored"),
        (Txt2Img(prompt=""), {"limits": Limits(max_native_size=32)}, "generated at 32 pixels"),
        (
            Txt2Img(prompt="", width=64, height=80, hires={"scale": 1.5, "steps": 1}),
            {},
            None,
        ),
        (Txt2Img(prompt="", width=64, height=72, hires={"scale": 1.5}), {}, "from 108 to 104"),
        (
            Txt2Img(prompt="", control_image=photo(), controlnets=[{"image": photo()}]),
            {},
            "control_image was ignored",
        ),
        (Img2Img(image=photo(), controlnets=[{"thresholds": (1, 2)}]), {}, "thresholds was"),
        (Img2Img(image=photo(70, 64)), {}, "width was rounded from 70 to 64"),
        (Img2Img(image=photo()), {"limits": Limits(max_size=32)}, "64x64 image was shrunk"),
        (Img2Img(image=photo(), width=128, height=64), {}, "stretched to fit 128x64"),
        (Img2Img(image=CLEAR), {}, "transparency"),
        (Upscale(image=CLEAR, format="jpeg"), {}, "transparency"),
        (Upscale(image=CLEAR), {}, None),
        (Img2Img(image=photo().convert("RGBA"), width=128, height=128), {}, None),
        (Txt2Img(prompt="", cfg_scale=2), {"overrides": PINNED}, None),
    ],
)
def test_each_change_gets_one_warning(params, options, warning):
    warnings = resolve(params, SD1, adapters=ADAPTERS, **options).warnings
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_a_clip_skip_below_the_familys_is_reported():
    model = replace(SD1, family=replace(SD1.family, clip_skip=2))
    [warning] = resolve(Txt2Img(prompt="", clip_skip=1), model).warnings
    assert warning.startswith("clip_skip was raised to 2")
    assert resolve(Txt2Img(prompt=""), model).warnings == ()


def test_choices_may_be_in_any_letter_case():
    choices = {"rng": "cpu", "preset": "fast", "format": "webp", "sampler": "euler_a"}
    choices |= {"scheduler": "karras", "decoder": "tiny", "previews": "auto"}
    shouted = {name: value.upper() for name, value in choices.items()}
    given = Txt2Img(prompt="", controlnets=[{"preprocessor": "Canny"}], **shouted)
    assert given == Txt2Img(prompt="", controlnets=[{"preprocessor": "canny"}], **choices)
    assert Img2Vid(image=photo(), rng="CPU").rng == "cpu"
