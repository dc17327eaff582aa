"""Each transformer family, through the real file formats, against its diffusers pipeline."""

import sys
from dataclasses import replace
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

from benchmarks import weights
from benchmarks.key_maps import KEY_MAPS
from benchmarks.reference import psnr
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.model import ComponentSpec
from pipelines.tasks import Hires, SkipLayers
from pipelines.weights.key_maps import tensor_source
from pipelines.weights.state_dict import build_empty, extract_parameter
from server.config.settings import Settings
from server.registry.served_model import find_models
from tests.support import tiny_dits
from tests.support.generation import SAME, generate_pixels, load, photo, task
from tests.support.parity import assert_same_and_sensitive, their_image, their_start
from tests.support.tiny_dits import MODELS, their_pipeline

FLOWS = [name for name in MODELS if not name.startswith("pixart")]


def usual_task(name, **changes):
    defaults = tiny_dits.family_of(name).defaults
    usual = {"width": 96, "height": 64, "steps": 4, "guidance": defaults.guidance}
    return task(**usual | {"cfg_scale": 1 if name.startswith("flux") else 4} | changes)


def chroma_text(pipeline, work, padding=1, t5_mask=True):
    """diffusers makes its mask of floats, which attention adds instead of applying."""
    arguments = {"prompt": None, "negative_prompt": None}
    for side, text in {"": work.prompt, "negative_": work.negative_prompt}.items():
        tokens = pipeline.tokenizer(text, padding="max_length", max_length=512, return_tensors="pt")
        real = tokens.attention_mask
        with torch.no_grad():
            states = pipeline.text_encoder(tokens.input_ids, real if t5_mask else None)[0]
        arguments[f"{side}prompt_embeds"] = states
        arguments[f"{side}prompt_attention_mask"] = torch.arange(512)[None] < real.sum() + padding
    return arguments


def their_arguments(name, pipeline, work):
    """The same request, in each pipeline's own terms."""
    if name.startswith("pixart"):
        start = their_start(pipeline.scheduler, work, 157.40728)
        return {"use_resolution_binning": False, "clean_caption": False} | start
    arguments = {"sigmas": np.linspace(1, 1 / work.steps, work.steps).tolist()}
    if name.startswith("flux"):
        arguments |= {"guidance_scale": work.guidance or 0, "true_cfg_scale": work.cfg_scale}
        arguments["max_sequence_length"] = 256 if name == "flux_schnell" else 512
    elif name == "chroma":
        arguments |= chroma_text(pipeline, work)
    elif name == "qwen_image":
        arguments |= {"guidance_scale": None, "true_cfg_scale": work.cfg_scale}
    elif name == "z_image":  # it counts guidance from zero
        arguments["guidance_scale"] = work.cfg_scale - 1
    return arguments


def expected(name, work, pipeline=None, **more):
    pipeline = pipeline or their_pipeline(name)
    return their_image(pipeline, work, **their_arguments(name, pipeline, work) | more)


@pytest.mark.parametrize("name", MODELS)
def test_txt2img_from_split_files_a_checkpoint_and_a_sharded_folder(dits, name):
    work = usual_task(name, prompt="a red circle, Cat")
    image = expected(name, work)
    assert_same_and_sensitive(dits.pipeline(name), work, image)
    for kind in ("checkpoint", "folder"):
        model = dits.model(name, kind)
        assert model.family.name == MODELS[name][0]
        assert psnr(generate_pixels(load(model), work), image) >= SAME, kind


@pytest.mark.parametrize("name", FLOWS)
def test_img2img(dits, name, monkeypatch):
    theirs = their_pipeline(name, "Img2Img")
    module = sys.modules[type(theirs).__module__]
    monkeypatch.setattr(module, "retrieve_latents", lambda out, **_: out.latent_dist.mean)
    if name == "chroma":  # see chroma_text
        as_floats = theirs._prepare_attention_mask
        theirs._prepare_attention_mask = lambda **given: as_floats(**given).bool()
    work = usual_task(name, image=np.asarray(photo(96, 64)), strength=0.7)
    image = expected(name, work, theirs, image=photo(96, 64), strength=0.7, width=96, height=64)
    assert_same_and_sensitive(dits.pipeline(name), work, image)


def test_pixarts_img2img_which_diffusers_has_no_pipeline_for(dits):
    theirs, work = their_pipeline("pixart"), usual_task("pixart", strength=0.6)
    pixels = torch.from_numpy(np.array(photo(96, 64))).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.no_grad():
        start = theirs.vae.encode(pixels).latent_dist.mean * theirs.vae.config.scaling_factor
    theirs.scheduler.set_timesteps(4)
    sigmas = theirs.scheduler.sigmas[1:].tolist()
    noise = torch.randn(start.shape, generator=torch.Generator().manual_seed(work.seed))
    latents = start / sigmas[0] + noise
    image = expected("pixart", work, theirs, latents=latents, sigmas=sigmas)
    work = replace(work, image=np.asarray(photo(96, 64)))
    assert_same_and_sensitive(dits.pipeline("pixart"), work, image)


def test_a_flows_hires_fix_starts_below_pure_noise(dits):
    pipeline = dits.pipeline("z_image")
    work = usual_task("z_image", hires=Hires(128, 96, 1, 0.7, "latent"))
    longer = replace(work, steps=5)  # a first pass that is thrown away could not matter
    assert psnr(generate_pixels(pipeline, work), generate_pixels(pipeline, longer)) < SAME


def test_flux_with_a_negative_prompt_and_another_distilled_scale(dits):
    work = usual_task("flux", cfg_scale=2, guidance=1.5)
    image = expected("flux", work)
    assert_same_and_sensitive(dits.pipeline("flux"), work, image)
    assert psnr(generate_pixels(dits.pipeline("flux"), replace(work, guidance=3.5)), image) < SAME


def test_a_flow_shift_replaces_the_models_own(dits):
    work = usual_task("qwen_image", flow_shift=3.0)
    fixed = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    image = expected("qwen_image", work, their_pipeline("qwen_image", scheduler=fixed))
    assert_same_and_sensitive(dits.pipeline("qwen_image"), work, image)
    assert (
        psnr(generate_pixels(dits.pipeline("qwen_image"), replace(work, flow_shift=None)), image)
        < SAME
    )


def test_the_lcm_sampler_on_a_flow(dits):
    work = usual_task("z_image", sampler="lcm", cfg_scale=1)
    noisy = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, stochastic_sampling=True)
    generator = torch.Generator().manual_seed(work.seed)
    noisy.step = partial(noisy.step, generator=generator)
    image = expected(
        "z_image", work, their_pipeline("z_image", scheduler=noisy), generator=generator
    )
    assert_same_and_sensitive(dits.pipeline("z_image"), work, image)


def test_skip_layer_guidance(dits):
    work = usual_task("sd35", steps=5, slg=SkipLayers(2.5, (1,), 0.01, 0.5))
    options = {"skip_guidance_layers": [1], "skip_layer_guidance_scale": 2.5}
    image = expected("sd35", work, **options, skip_layer_guidance_stop=0.5)
    assert_same_and_sensitive(dits.pipeline("sd35"), work, image)
    for change in ({"scale": 1.5}, {"layers": (0,)}, {"start": 0.2}, {"end": 0.7}):
        other = replace(work, slg=replace(work.slg, **change))
        assert psnr(generate_pixels(dits.pipeline("sd35"), other), image) < SAME, change


def test_sd3_without_t5_and_with_a_clip_skip(dits):
    theirs = their_pipeline("sd3", text_encoder_3=None, tokenizer_3=None)
    work = usual_task("sd3", clip_skip=3, cfg_scale=1)
    pipeline = load(dits.model("sd3", t5xxl=None))
    assert_same_and_sensitive(pipeline, work, expected("sd3", work, theirs, clip_skip=1))


def test_sd3s_clip_l_without_a_projection_has_the_identity(dits, tmp_path):
    tensors, images = tiny_dits.part_tensors("sd3")["clip_l"], []
    del tensors["text_projection.weight"]
    for name, more in {"bare": {}, "identity": {"text_projection.weight": torch.eye(64)}}.items():
        save_file(tensors | more, tmp_path / name)
        images.append(
            generate_pixels(load(dits.model("sd3", clip_l=tmp_path / name)), usual_task("sd3"))
        )
    assert psnr(*images) >= SAME


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({"chroma_mask_pad": 0}, {"padding": 0}),
        ({"chroma_t5_mask": False}, {"t5_mask": False}),
        ({"chroma_dit_mask": False}, {"padding": 512}),
    ],
    ids=str,
)
def test_chromas_masks(dits, settings, theirs):
    model = find_models(Settings(model=str(dits.folder("chroma")), **settings)).model
    work, pipeline = usual_task("chroma", steps=2), their_pipeline("chroma")
    image = expected("chroma", work, pipeline, **chroma_text(pipeline, work, **theirs))
    assert psnr(generate_pixels(load(model), work), image) >= SAME
    assert psnr(generate_pixels(dits.pipeline("chroma"), work), image) < SAME


def test_weights_scale_t5s_states_and_qwen_reads_brackets_as_text(dits):
    weighted = usual_task("chroma", prompt="a (red:4) circle")
    theirs, plain = their_pipeline("chroma"), usual_task("chroma")
    text = chroma_text(theirs, plain)
    states = text["prompt_embeds"][:, :5]  # three words, the end, and one of padding
    mean = states.mean()
    states[:, 1] *= 4
    states *= ratio if 0.2 < (ratio := mean / states.mean()) < 2 else 1
    image = expected("chroma", plain, theirs, **text)
    assert_same_and_sensitive(dits.pipeline("chroma"), weighted, image)
    assert psnr(generate_pixels(dits.pipeline("chroma"), plain), image) < SAME
    work = usual_task("z_image", prompt=weighted.prompt)
    assert_same_and_sensitive(dits.pipeline("z_image"), work, expected("z_image", work))


@pytest.mark.parametrize(
    ("name", "converter", "full_width"),
    [
        ("flux", "flux_transformer", {"num_attention_heads": 24}),
        ("chroma", "chroma_transformer", {"num_attention_heads": 24}),
        ("sd3", "sd3_transformer", {}),
        ("sd35", "sd3_transformer", {}),
        ("z_image", "z_image_transformer", {}),
    ],
)
def test_the_makers_names_mean_the_same_to_diffusers_converters(name, converter, full_width):
    """Two of them assume the real width, so the matrices are cut to one column."""
    tiny, (*_, key_map, _) = tiny_dits.networks(name)["transformer"], MODELS[name]
    network = build_empty(lambda: type(tiny).from_config(tiny.config, **full_width))
    part = ComponentSpec(dict(network.config), CheckpointIndex(None, {}), KEY_MAPS[key_map])
    origins = {key: tensor_source(key, part) for key in network.state_dict()}
    shapes = weights.export_tensors(network, part.config, key_map)
    stored = {k: torch.rand(v.shape[0], *[1] * (v.ndim - 1)) for k, v in shapes.items()}
    converted = getattr(converters, f"convert_{converter}_checkpoint_to_diffusers")(dict(stored))
    assert converted.keys() == origins.keys()
    for key, origin in origins.items():
        assert torch.equal(extract_parameter(stored[origin.name], origin), converted[key]), key


def test_wans_vae_names_mean_the_same_to_diffusers_converter():
    converted = converters.convert_wan_vae_to_diffusers(tiny_dits.part_tensors("qwen_image")["vae"])
    for key, value in tiny_dits.vae("qwen_image").state_dict().items():
        assert torch.equal(converted[key].float(), value), key
