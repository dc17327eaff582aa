"""Each family, through the real file formats, against its diffusers pipeline."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from PIL import Image
from torch.nn import functional

from benchmarks.reference import psnr
from pipelines.checkpoints.identify import identify
from pipelines.tasks import Hires
from tests.support import tiny
from tests.support.generation import SAME, generate_pixels, load, photo, task
from tests.support.parity import assert_same_and_sensitive, scheduler, their_image, their_pipeline

FAMILIES = ["sd1", "sd2", "sdxl"]


def using_the_posterior_mean(pipeline, monkeypatch):
    module = sys.modules[type(pipeline).__module__]
    monkeypatch.setattr(module, "retrieve_latents", lambda out, **_: out.latent_dist.mean)
    return pipeline


@pytest.mark.parametrize("kind", ["file", "folder"])
@pytest.mark.parametrize("name", FAMILIES)
def test_txt2img_at_a_size_that_does_not_halve_evenly(zoo, name, kind):
    work = task(width=72, height=40)
    assert_same_and_sensitive(
        zoo.pipeline(name, kind), work, their_image(their_pipeline(name), work)
    )


@pytest.mark.parametrize("name", [*FAMILIES, "sdxl_refiner"])
def test_the_single_files_mean_the_same_to_diffusers_converters(name):
    stored, networks = tiny.tensors(name), tiny.networks(name)
    converted = {
        "unet": converters.convert_ldm_unet_checkpoint(dict(stored), networks["unet"].config),
        "vae": converters.convert_ldm_vae_checkpoint(dict(stored), networks["vae"].config),
    }
    last = tiny.CONFIGS[name].family.encoders[-1]
    if last.open_clip:
        clip = networks[last.folder]
        converted[last.folder] = converters.convert_open_clip_checkpoint(
            clip, stored, last.prefixes[0]
        )
    for component, tensors in converted.items():
        tensors = {key.removeprefix("text_model."): value for key, value in tensors.items()}
        for key, value in networks[component].state_dict().items():
            assert torch.equal(tensors[key.removeprefix("text_model.")].float(), value), key


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("changes", [{"negative_prompt": ""}, {"cfg_scale": 1}], ids=str)
def test_no_negative_prompt_and_no_guidance(zoo, name, changes):
    work = task(**changes)
    assert_same_and_sensitive(zoo.pipeline(name), work, their_image(their_pipeline(name), work))


@pytest.mark.parametrize(("name", "ours"), [("sd1", 2), ("sd2", 3), ("sdxl", 3)])
def test_clip_skip(zoo, name, ours, monkeypatch):
    clip = tiny.networks(name)["text_encoder"]
    if not hasattr(clip, "text_model"):  # diffusers still looks for the final norm in there
        monkeypatch.setitem(vars(clip), "text_model", clip)
    expected = their_image(their_pipeline(name), task(negative_prompt="", cfg_scale=1), clip_skip=1)
    assert_same_and_sensitive(zoo.pipeline(name), task(clip_skip=ours, cfg_scale=1), expected)
    assert psnr(generate_pixels(zoo.pipeline(name), task(cfg_scale=1)), expected) < SAME


@pytest.mark.parametrize(("name", "zero_snr"), [("sd2", False), ("sd1", True), ("sdxl", True)])
def test_velocity_prediction(zoo, name, zero_snr):
    theirs = scheduler(prediction_type="v_prediction", rescale_betas_zero_snr=zero_snr)
    pipeline = load(replace(identify(zoo.file(name)), prediction="v", zero_snr=zero_snr))
    assert_same_and_sensitive(pipeline, task(), their_image(their_pipeline(name, theirs), task()))


def test_distilled_guidance(zoo):
    work = task(cfg_scale=1, guidance=6.5)
    expected = their_image(their_pipeline("sd1_lcm"), work, guidance_scale=6.5)
    assert_same_and_sensitive(zoo.pipeline("sd1_lcm"), work, expected)
    assert (
        psnr(generate_pixels(zoo.pipeline("sd1_lcm"), replace(work, guidance=3)), expected) < SAME
    )


@pytest.mark.parametrize("name", [*FAMILIES, "sdxl_refiner"])
def test_img2img(zoo, name, monkeypatch):
    theirs = using_the_posterior_mean(their_pipeline(name, kind="Img2Img"), monkeypatch)
    # Both run four of the five steps: we follow A1111 in running one more than strength * steps.
    work = task(image=np.asarray(photo(64, 48)), height=48, strength=0.7)
    expected = their_image(theirs, work, image=photo(64, 48), strength=0.8)
    assert_same_and_sensitive(zoo.pipeline(name), work, expected)


@pytest.mark.parametrize("name", [*FAMILIES, *(f"{name}_inpaint" for name in FAMILIES)])
def test_inpainting(zoo, name, monkeypatch):
    theirs = using_the_posterior_mean(their_pipeline(name, kind="Inpaint"), monkeypatch)
    mask = Image.new("L", (64, 64))
    mask.paste(255, (8, 16, 56, 64))
    work = task(image=np.asarray(photo()), mask=np.asarray(mask), strength=0.7)
    generated = their_image(
        theirs, work, image=photo(), mask_image=mask, strength=0.8, width=64, height=64
    )
    assert_same_and_sensitive(
        zoo.pipeline(name), work, Image.composite(Image.fromarray(generated), photo(), mask)
    )


def test_an_inpainting_model_generates_from_a_prompt_alone(zoo, monkeypatch):
    theirs = using_the_posterior_mean(their_pipeline("sd1_inpaint", kind="Inpaint"), monkeypatch)
    everything = {
        "image": photo(),
        "mask_image": Image.new("L", (64, 64), 255),
        "width": 64,
        "height": 64,
    }
    assert_same_and_sensitive(
        zoo.pipeline("sd1_inpaint"), task(), their_image(theirs, task(), **everything)
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_hires_fix(zoo, name):
    work = task(hires=Hires(96, 80, steps=3, strength=0.6, upscaler="latent"))
    small = their_image(their_pipeline(name), work, output_type="latent")
    large = functional.interpolate(torch.from_numpy(small)[None], (10, 12), mode="bilinear")
    expected = their_image(their_pipeline(name, kind="Img2Img"), work, image=large, strength=0.6)
    assert_same_and_sensitive(zoo.pipeline(name), work, expected)


def test_weights_and_break_against_embeddings_built_by_hand(zoo):
    theirs = their_pipeline("sd1")
    with torch.no_grad():
        first, second, negative = (
            theirs.encode_prompt(text, "cpu", 1, False)[0]
            for text in ("a red circle", "on black", "blurry")
        )
    weighted = first.clone()
    weighted[0, 2] *= 1.8
    weighted *= first.mean() / weighted.mean()
    embeddings = {
        "prompt": None,
        "negative_prompt": None,
        "prompt_embeds": torch.cat([weighted, second], 1),
        "negative_prompt_embeds": torch.cat([negative, negative], 1),  # twice is the same as once
    }
    expected = their_image(theirs, task(), **embeddings)
    assert_same_and_sensitive(
        zoo.pipeline("sd1"), task(prompt="a (red:1.8) circle BREAK on black"), expected
    )
    assert (
        psnr(
            generate_pixels(zoo.pipeline("sd1"), task(prompt="a red circle BREAK on black")),
            expected,
        )
        < SAME
    )
