"""A copy of latentd gets the folder `toy` and one line in its registry, and serves the family."""

import base64
import io
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.reference import ClipTokenizer
from tests.support import tiny
from tests.support.running import ROOT, encoded, environment, reply_images, serving

GAIN = 0.5
TO_COLOR = {
    folder: 0.03 * torch.randn(3, 64, generator=torch.Generator().manual_seed(seed))
    for seed, folder in enumerate(["transformer", "transformer_2"])
}


def add_the_family(root):
    families = shutil.copytree(ROOT / "pipelines", root / "pipelines") / "families"
    shutil.copytree(Path(__file__).with_name("toy"), families / "toy")
    registry = families / "registry.py"
    registry.write_text(registry.read_text().replace("PACKAGES = (", 'PACKAGES = ("toy",'))


def save_model(folder):
    networks = {name: {"to_color.weight": weight} for name, weight in TO_COLOR.items()}
    networks["vae"] = {"toy_gain": torch.tensor([GAIN])}
    for name, tensors in networks.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text("{}")
        save_file(tensors, folder / name / "diffusion_pytorch_model.safetensors")
    tiny.networks("sd1")["text_encoder"].save_pretrained(folder / "text_encoder")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy")
    add_the_family(root)
    save_model(root / "model")
    with serving("--model", root / "model", env=environment(root)) as server:
        yield server


def expected_color(prompt):
    """Return the color that the second denoiser leads to, with the default guidance scale of 2."""
    tokens = ClipTokenizer(49407)([prompt, ""], padding="max_length", max_length=77).input_ids
    with torch.no_grad():
        states = tiny.networks("sd1")["text_encoder"](tokens).last_hidden_state
    positive, negative = states.mean(dim=1) @ TO_COLOR["transformer_2"].T
    latent = negative + 2 * (positive - negative)
    signed_pixel = (latent / 2 + 0.1) / GAIN
    return 127.5 * (signed_pixel.numpy() + 1)


def passes(server):
    stages = ("diffusion", "diffusion_2")
    return np.array([server.metric("latentd_pass_rows_count", stage=name) for name in stages])


def test_it_generates_an_image_with_each_denoiser_in_its_range_of_noise(server):
    before = passes(server)
    [image] = reply_images(server.post("/txt2img", prompt="a red circle", width=96, height=48))
    assert image.size == (96, 48)
    assert np.abs(np.asarray(image) - expected_color("a red circle")).max() <= 1
    assert np.abs(expected_color("a red circle") - expected_color("a dog")).max() > 3
    assert list(passes(server) - before) == [2, 2]  # at sigmas 1 and 0.75, then 0.5 and 0.25


def test_masks_tiles_and_the_hires_fix_follow_its_latent_format(server):
    source = Image.new("RGB", (64, 32), (200, 40, 90))
    mask = Image.new("L", source.size)
    mask.paste(255, (32, 0, 64, 32))
    reply = server.post("/img2img", prompt="a dog", image=encoded(source), mask=encoded(mask))
    inpainted = np.asarray(reply_images(reply)[0])
    assert (inpainted[:, :16] == (200, 40, 90)).all()
    assert np.abs(inpainted[:, 48:] - expected_color("a dog")).max() <= 1

    hires = {"width": 1024, "height": 1024, "upscaler": "latent"}
    [large] = reply_images(server.post("/txt2img", prompt="a dog", hires=hires, vae_tiling=True))
    assert large.size == (1024, 1024)
    assert np.abs(np.asarray(large) - expected_color("a dog")).max() <= 1


def test_it_generates_a_video_from_three_latent_frames(server):
    start = np.array([200, 40, 90])
    reply = server.post("/img2vid", image=encoded(Image.new("RGB", (64, 32), tuple(start))))
    assert reply.status_code == 200, reply.text
    with av.open(io.BytesIO(base64.b64decode(reply.json()["images"][0]["data"]))) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    assert frames.shape == (9, 32, 64, 3)
    end = expected_color("")
    expected = [start] + [(start + end) / 2] * 4 + [end] * 4
    assert np.abs(frames.mean(axis=(1, 2)) - expected).max() < 6  # the codec is lossy


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("/txt2img", {"prompt": "a dog", "width": 72}, "multiple of 16"),
        ("/img2vid", {"image": encoded(Image.new("RGB", (64, 32))), "frames": 8}, "multiple of 4"),
    ],
)
def test_requests_are_checked_against_its_latent_format(server, route, fields, message):
    reply = server.post(route, **fields)
    assert reply.status_code == 422 and message in reply.text
