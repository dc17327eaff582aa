from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

from benchmarks.reference import psnr
from benchmarks.weights import export_tensors, randomize
from pipelines.checkpoints import demo
from pipelines.checkpoints.identify import identify
from pipelines.configs.upscalers import identify_upscaler
from pipelines.errors import ModelError
from pipelines.media.images import to_image, to_tensor
from pipelines.models import esrgan
from pipelines.tasks import UpscaleTask
from tests.support.generation import SAME, generate_pixels, load, photo, task
from tests.support.shared import shared


def with_upscaler(path, **options):
    return load(identify(demo.FOLDER), identify_upscaler(path), **options)


def upscale(pipeline, image, repeats=1, name="model"):
    width, height = (side * pipeline.upscaler.scale**repeats for side in image.size)
    return generate_pixels(
        pipeline,
        UpscaleTask(
            image=np.asarray(image), upscaler=name, repeats=repeats, width=width, height=height
        ),
    )


def by_the_paper(state, x, blocks, doublings, fold):
    """RRDBNet straight from the original ESRGAN's tensor names, sharing no code with ours."""

    def conv(name, x, slope=1.0):
        weight, bias = (state[f"model.{name}.{kind}"].float() for kind in ("weight", "bias"))
        return functional.leaky_relu(functional.conv2d(x, weight, bias, padding=1), slope)

    trunk = x = conv(0, functional.pixel_unshuffle(x, fold))
    for block in range(blocks):
        inner = trunk
        for dense in (1, 2, 3):
            prefix, seen = f"1.sub.{block}.RDB{dense}.conv", [inner]
            for layer in (1, 2, 3, 4):
                seen.append(conv(f"{prefix}{layer}.0", torch.cat(seen, 1), 0.2))
            inner = inner + 0.2 * conv(f"{prefix}5.0", torch.cat(seen, 1))
        trunk = trunk + 0.2 * inner
    x = x + conv(f"1.sub.{blocks}", trunk)
    for step in range(1, doublings + 1):
        x = conv(3 * step, x.repeat_interleave(2, 2).repeat_interleave(2, 3), 0.2)
    return conv(3 * doublings + 4, conv(3 * doublings + 2, x, 0.2))


@pytest.mark.parametrize(
    ("key_map", "wrapper", "doublings", "fold"),
    [
        ("old_esrgan", None, 2, 1),
        ("old_esrgan", None, 1, 1),
        ("esrgan", None, 2, 1),
        ("same", "params_ema", 2, 1),
        ("same", "params", 2, 2),
    ],
)
def test_esrgan_files(key_map, wrapper, doublings, fold, tmp_path):
    config = {"width": 8, "growth": 4, "blocks": 2, "doublings": doublings, "fold": fold}
    network, path = randomize(esrgan.Rrdb(**config), "rrdb"), tmp_path / "4x-Test.PTH"
    network.conv_last.bias.data += 0.5
    state = export_tensors(network, config, key_map)
    torch.save(
        {wrapper: state} if wrapper else state, path, _use_new_zipfile_serialization=bool(wrapper)
    )
    pipeline, scale = with_upscaler(path), 2**doublings // fold
    old = export_tensors(network, config, "old_esrgan")
    expected = to_image(by_the_paper(old, to_tensor(photo(24, 16)), 2, doublings, fold))
    assert np.asarray(expected).std() > 10
    assert psnr(upscale(pipeline, photo(24, 16)), expected) >= SAME
    assert upscale(pipeline, photo(7, 1)).shape == (scale, 7 * scale, 3)


def test_repeats_run_the_model_again(zoo):
    pipeline = with_upscaler(zoo.upscaler())
    twice = upscale(pipeline, Image.fromarray(upscale(pipeline, photo(12, 8))))
    assert np.array_equal(upscale(pipeline, photo(12, 8), repeats=2), twice)


@pytest.mark.parametrize("name", ["model", "lanczos"])
def test_alpha_survives(zoo, name):
    image, alpha = photo(32, 32), photo(32, 32, seed=1).convert("L")
    image.putalpha(alpha)
    result = upscale(with_upscaler(zoo.upscaler()), image, name=name)
    assert np.array_equal(result[..., 3], alpha.resize((64, 64), Image.Resampling.LANCZOS))


def test_an_image_generated_small_is_enlarged_by_the_model(zoo):
    pipeline = with_upscaler(zoo.upscaler(), max_native_size=64)
    small = Image.fromarray(generate_pixels(pipeline, task()))
    assert np.array_equal(
        generate_pixels(pipeline, replace(task(), width=128, height=128)), upscale(pipeline, small)
    )


def test_real_weights_sharpen_and_leave_no_seams():
    pipeline = with_upscaler(shared("weights/realesr-animevideov3.safetensors"))
    original = Image.new("RGB", (1600, 160), "white")
    for x in range(0, 1600, 70):
        ImageDraw.Draw(original).ellipse((x, 20, x + 110, 130), (x % 255, 90, 200), "black", 5)
    small = original.resize((400, 40), Image.Resampling.BICUBIC)
    tiled = upscale(pipeline, small)
    assert psnr(tiled, original) > psnr(upscale(pipeline, small, name="lanczos"), original) + 1
    whole = np.asarray(to_image(pipeline.upscaler.stage.run(tile=to_tensor(small))[0]))
    assert np.abs(tiled.astype(int) - whole).max() <= 1


def test_another_kind_of_file_is_refused(zoo):
    with pytest.raises(ModelError, match="not an ESRGAN"):
        identify_upscaler(zoo.file("sd1"))
