"""Published files' names and shapes load with nothing missing or left over."""

from functools import partial

import pytest
import torch

from benchmarks.weights import FULL_SIZE
from pipelines import esrgan, networks
from pipelines.catalog.configs import vae_part
from pipelines.catalog.identify import read_checkpoint
from pipelines.catalog.parts import Part, components
from pipelines.catalog.upscalers import read_upscaler
from pipelines.pipeline import empty_networks
from pipelines.weights.loading import build_empty, fill
from tests.support.shared import config, layout

CHECKPOINTS = [
    (["sd15_single_file", "sd15_single_file_ema_extra"], "sd1", "sd15"),
    (["sd15_inpaint_single_file"], "sd1", "sd15_inpaint"),
    (["sd2_single_file"], "sd2", "sd21"),
    (["sd2_inpaint_single_file"], "sd2", "sd2_inpaint"),
    (["sdxl_single_file"], "sdxl", "sdxl"),
    (["sdxl_refiner_single_file"], "sdxl_refiner", "sdxl_refiner"),
]
# These change no result in fused attention, or are ours to decide.
IRRELEVANT = {"sample_size", "upcast_attention", "force_upcast", "scaling_factor"}


def assert_fills(network, part):
    def read(stored):
        return torch.zeros(()).expand(stored.shape)

    fill(network, part, read)
    assert not any(tensor.is_meta for tensor in (*network.parameters(), *network.buffers()))


def assert_agrees(ours, published):
    for key in published.keys() & ours.keys() - IRRELEVANT:
        mine, theirs = ours[key], published[key]
        if isinstance(mine, list) and not isinstance(theirs, list):
            theirs = [theirs] * len(mine)
        if key == "transformer_layers_per_block":  # a level without attention has no depth
            mine, theirs = mine[1:], theirs[1:]
        assert key.startswith("_") or mine == theirs or list(mine) == theirs, key


@pytest.mark.parametrize(("files", "family", "folder"), CHECKPOINTS, ids=lambda v: str(v)[:14])
def test_checkpoints(files, family, folder):
    model = read_checkpoint(layout(*files))
    assert (model.family.name, model.inpaints) == (family, "inpaint" in folder)
    built = empty_networks(model, None)
    for name, part in components(model, None).items():
        assert_fills(built[name], part)

    assert_agrees(built["diffusion"].config, config(f"{folder}/unet"))
    assert_agrees(built["vae"].config, config(f"{folder}/vae"))
    assert model.latent_scale == config(f"{folder}/vae").get("scaling_factor", 0.18215)
    for part, encoder in zip(model.text_encoders, model.family.encoders, strict=True):
        published = config(f"{folder.removesuffix('_refiner')}/{encoder.folder}")
        assert_agrees(
            part.config,
            published
            if encoder.projected
            else published | {"projection_dim": part.config["hidden_size"]},
        )
    if not model.inpaints and family in FULL_SIZE:
        assert_agrees(FULL_SIZE[family].unet, config(f"{folder}/unet"))


@pytest.mark.parametrize("name", ["sd_vae_ldm", "sd15_vae_diffusers", "sdxl_vae_diffusers"])
def test_standalone_vaes(name):
    part = vae_part(layout(name))
    assert_fills(build_empty(partial(networks.build_vae, part.config)), part)


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_diffusers_unets(name):
    part = Part(config(f"{name}/unet"), layout(f"{name}_unet_diffusers"), "same")
    assert_fills(build_empty(partial(networks.build_unet, part.config)), part)


@pytest.mark.parametrize("name", ["old_arch_x4", "realesrgan_x4plus", "compact_animevideov3"])
def test_upscalers(name):
    upscaler = read_upscaler(layout(f"esrgan_{name}"))
    assert upscaler.scale == 4
    build = partial(esrgan.ARCHITECTURES[upscaler.architecture], **upscaler.part.config)
    assert_fills(build_empty(build), upscaler.part)
