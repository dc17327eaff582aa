"""The demo model means what it is told, through the same code as any other model."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

from benchmarks.reference import psnr
from pipelines.catalog import demo
from pipelines.catalog.samplers import SAMPLERS, SCHEDULERS
from pipelines.catalog.tasks import Hires
from tests.support.drawing import demo_pipeline, draw, task
from tests.support.judge import describe
from training.shapes import COLOURS, SHAPES

RED_CIRCLE = ("red", "circle", "white")


def drawn(sampler="euler", precision="auto", **changes):
    usual = {
        "negative_prompt": "",
        "steps": 10,
        "cfg_scale": demo.DEFAULTS.cfg_scale,
        "rng": "cuda",
    }
    return draw(demo_pipeline(precision), task(sampler, **usual | changes))


def test_it_is_under_ten_megabytes():
    assert sum(path.stat().st_size for path in demo.FOLDER.rglob("*")) < 10**7


@pytest.mark.parametrize(("seed", "words"), list(enumerate(product(COLOURS, SHAPES))), ids=str)
def test_every_colour_and_shape(seed, words):
    background = "black" if seed % 4 == 0 else "white"
    prompt = f"a {' '.join(words)} on {background}"
    assert describe(drawn(prompt=prompt, seed=seed)) == (*words, background)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler(sampler):
    picture = drawn(sampler, scheduler=SAMPLERS[sampler].scheduler, steps=demo.DEFAULTS.steps)
    assert describe(picture) == RED_CIRCLE


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_schedule(scheduler):
    assert describe(drawn(scheduler=scheduler)) == RED_CIRCLE


@pytest.mark.parametrize(("precision", "floor"), [("fp16", 35), ("bf16", 30)])
def test_the_gpus_precision_policies(precision, floor):
    half, full = drawn(precision=precision, steps=6), drawn(steps=6)
    assert describe(half) == RED_CIRCLE
    assert floor <= psnr(half, full) < np.inf
    print(f"{precision}: {psnr(half, full):.1f} dB against fp32")


@pytest.mark.parametrize("size", [(512, 512), (768, 512), (200, 264)])
def test_large_sizes_are_drawn_small_and_upscaled(size):
    picture = drawn(width=size[0], height=size[1])
    assert picture.shape == (size[1], size[0], 3)
    assert describe(picture) == RED_CIRCLE


@pytest.mark.parametrize("size", [(8, 8), (8, 1024), (24, 40)])
def test_extreme_sizes(size):
    assert drawn(width=size[0], height=size[1], steps=1).shape == (size[1], size[0], 3)


def test_weights_and_words_past_the_first_chunk_keep_their_meaning():
    assert describe(drawn(prompt="a (red:1.3) [circle]")) == RED_CIRCLE
    assert describe(drawn(prompt="a red circle BREAK a red circle")) == RED_CIRCLE


@pytest.mark.parametrize("upscaler", ["latent", "latent_nearest", "latent_bicubic", "lanczos"])
def test_hires_fix(upscaler):
    picture = drawn(width=48, height=48, hires=Hires(64, 64, 6, 0.6, upscaler))
    assert picture.shape == (64, 64, 3) and describe(picture) == RED_CIRCLE


def test_strength_decides_between_the_picture_and_the_prompt():
    source = drawn(prompt="a blue square")
    assert psnr(drawn(image=source, strength=0.0), source) > 25
    assert describe(drawn(image=source, strength=0.2)) == ("blue", "square", "white")
    assert describe(drawn(image=source, strength=1.0)) == RED_CIRCLE


def test_a_mask_changes_only_its_white_part():
    source, mask = Image.new("RGB", (256, 256), (245, 245, 245)), Image.new("L", (256, 256))
    source.paste((9, 99, 199), (0, 0, 256, 3))
    mask.paste(255, (16, 16, 240, 240))
    source, mask = np.asarray(source), np.asarray(mask)
    picture = drawn(width=256, height=256, image=source, mask=mask, strength=1.0)
    assert np.array_equal(picture[mask == 0], source[mask == 0])
    assert describe(picture[4:]) == RED_CIRCLE
