"""The demo model means what it is told, through the same code as any other model."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from benchmarks.reference import psnr
from pipelines.checkpoints import demo
from pipelines.sampling.names import SAMPLERS, SCHEDULERS
from pipelines.tasks import Control, Hires, Lora
from tests.support.generation import demo_pipeline, generate_pixels, named, task
from tests.support.judge import describe
from training.shapes import COLORS, SHAPES

RED_CIRCLE = ("red", "circle", "white")


def generated(sampler="euler", precision="auto", **changes):
    usual = {
        "negative_prompt": "",
        "steps": 10,
        "cfg_scale": demo.DEFAULTS.cfg_scale,
        "rng": "cuda",
    }
    return generate_pixels(demo_pipeline(precision), task(sampler, **usual | changes))


def test_it_is_under_ten_megabytes_and_its_adapters_under_three():
    sizes = Counter()
    for path in demo.FOLDER.rglob("*.*"):
        sizes[path.parent.name in ("loras", "controlnets")] += path.stat().st_size
    assert sizes[False] < 10**7 and sizes[True] < 3 * 10**6


@pytest.mark.parametrize(("seed", "words"), list(enumerate(product(COLORS, SHAPES))), ids=str)
def test_every_color_and_shape(seed, words):
    background = "black" if seed % 4 == 0 else "white"
    prompt = f"a {' '.join(words)} on {background}"
    assert describe(generated(prompt=prompt, seed=seed)) == (*words, background)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.slow
def test_every_sampler(sampler):
    image = generated(sampler, scheduler=SAMPLERS[sampler].scheduler, steps=demo.DEFAULTS.steps)
    assert describe(image) == RED_CIRCLE


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_schedule(scheduler):
    assert describe(generated(scheduler=scheduler)) == RED_CIRCLE


@pytest.mark.parametrize(("precision", "floor"), [("fp16", 35), ("bf16", 30)])
def test_the_gpus_precision_policies(precision, floor):
    half, full = generated(precision=precision, steps=6), generated(steps=6)
    assert describe(half) == RED_CIRCLE
    assert floor <= psnr(half, full) < np.inf
    print(f"{precision}: {psnr(half, full):.1f} dB against fp32")


@pytest.mark.parametrize("size", [(512, 512), (768, 512), (200, 264)])
def test_large_sizes_are_generated_small_and_upscaled(size):
    image = generated(width=size[0], height=size[1])
    assert image.shape == (size[1], size[0], 3)
    assert describe(image) == RED_CIRCLE


@pytest.mark.parametrize("size", [(8, 8), (8, 1024), (24, 40)])
def test_extreme_sizes(size):
    assert generated(width=size[0], height=size[1], steps=1).shape == (size[1], size[0], 3)


def test_weights_and_words_past_the_first_chunk_keep_their_meaning():
    assert describe(generated(prompt="a (red:1.3) [circle]")) == RED_CIRCLE
    assert describe(generated(prompt="a red circle BREAK a red circle")) == RED_CIRCLE


@pytest.mark.parametrize("upscaler", ["latent", "latent_nearest", "latent_bicubic", "lanczos"])
def test_hires_fix(upscaler):
    image = generated(width=48, height=48, hires=Hires(64, 64, 6, 0.6, upscaler))
    assert image.shape == (64, 64, 3) and describe(image) == RED_CIRCLE


def test_strength_decides_between_the_image_and_the_prompt():
    source = generated(prompt="a blue square")
    assert psnr(generated(image=source, strength=0.0), source) > 25
    assert describe(generated(image=source, strength=0.2)) == ("blue", "square", "white")
    assert describe(generated(image=source, strength=1.0)) == RED_CIRCLE


def test_a_mask_changes_only_its_white_part():
    source, mask = Image.new("RGB", (256, 256), (245, 245, 245)), Image.new("L", (256, 256))
    source.paste((9, 99, 199), (0, 0, 256, 3))
    mask.paste(255, (16, 16, 240, 240))
    source, mask = np.asarray(source), np.asarray(mask)
    image = generated(width=256, height=256, image=source, mask=mask, strength=1.0)
    assert np.array_equal(image[mask == 0], source[mask == 0])
    assert describe(image[4:]) == RED_CIRCLE


def coloured(image):
    return np.ptp(image.astype(int), axis=2) > 60


@pytest.mark.parametrize("prompt", ["a red circle", "a blue square", "a green circle on black"])
def test_its_lora_makes_shapes_hollow(prompt):
    lora = Lora(named(demo.FOLDER / "loras/hollow.safetensors"))
    plain, styled = (coloured(generated(prompt=prompt, loras=loras)) for loras in ((), (lora,)))
    holes = [
        (ndimage.binary_fill_holes(each) & ~each).sum() / each.sum() for each in (plain, styled)
    ]
    assert holes[0] == 0 and holes[1] > 0.1


@pytest.mark.parametrize(
    "box", [(5, 5, 33, 33), (31, 5, 59, 33), (5, 31, 33, 59), (31, 31, 59, 59)]
)
def test_its_controlnet_puts_the_shape_where_the_edges_are(box):
    guide = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(guide).ellipse(box, "blue")
    file, wanted = named(demo.FOLDER / "controlnets/edges.safetensors"), coloured(np.asarray(guide))
    controlled = generated(controls=(Control(file, np.asarray(guide), canny=(100, 200)),))
    overlaps = [
        (c & wanted).sum() / (c | wanted).sum() for c in map(coloured, (generated(), controlled))
    ]
    assert overlaps[0] < 0.5 and overlaps[1] > 0.75
    assert describe(controlled) == RED_CIRCLE
