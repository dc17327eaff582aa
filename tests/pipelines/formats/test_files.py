"""Model files as people have them, and as they get damaged."""

import argparse
import collections
import json
import os
import shutil
import sys
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks import weights
from pipelines.checkpoints.identify import UNET, VAE, identify
from pipelines.errors import ModelError
from pipelines.formats.reader import read_header
from pipelines.weights.tensor_reader import TensorReader
from tests.support import tiny
from tests.support.generation import generate_pixels, load, task

QUICK = task(steps=2, width=32, height=32)
BIAS = f"{UNET}middle_block.0.in_layers.0.bias"


@pytest.fixture
def write(tmp_path):
    def written(tensors, name="model.safetensors", **metadata):
        save_file(tensors, tmp_path / name, metadata or None)
        return tmp_path / name

    return written


def assert_same_image_as(zoo, name, path, vae=None):
    pipeline = load(replace(identify(path, vae), prediction="epsilon"))
    assert np.array_equal(
        generate_pixels(pipeline, QUICK), generate_pixels(zoo.pipeline(name), QUICK)
    )


def without(tensors, prefix):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_lightning_checkpoint_loads_and_nothing_in_it_runs(zoo, zipped, tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    module = types.ModuleType("lightning_callbacks")
    module.ModelCheckpoint = type("ModelCheckpoint", (dict,), {"__module__": module.__name__})
    content = {
        "state_dict": tiny.tensors("sd1") | {"model_ema.decay": torch.tensor(0.9)},
        "callbacks": {module.ModelCheckpoint: module.ModelCheckpoint(score=torch.tensor(1.0))},
        "extras": [
            Trap(),
            np.float64(3),
            argparse.Namespace(a={1}),
            collections.defaultdict(list, a=[1]),
        ],
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save(content, tmp_path / "Old Model.CKPT", _use_new_zipfile_serialization=zipped)
    assert_same_image_as(zoo, "sd1", tmp_path / "Old Model.CKPT")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_views_and_types_read_exactly(zipped, tmp_path):
    base = torch.randn(6, 8)
    tensors = {
        "half": base[:1, :3].half(),
        "transposed": base.T,
        "sliced": base[2:, 1::2],
        "scalar": base[3, 3],
    }
    tensors |= {"bf16": base.bfloat16(), "parameter": torch.nn.Parameter(base.double())}
    torch.save(tensors, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    header = read_header(tmp_path / "a.pt")
    torch.testing.assert_close(
        {k: TensorReader().read(v) for k, v in header.tensors.items()}, tensors, atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("sd1", "text_model.", ""),
        ("sd2", "cond_stage_model.", "conditioner.embedders.0."),
        ("sdxl", "text_projection", "text_projection.weight"),
    ],
)
def test_other_savers_names(zoo, write, name, old, new):
    tensors = {key.replace(old, new): value for key, value in tiny.tensors(name).items()}
    tensors = {
        k: v.T.contiguous() if k.endswith("projection.weight") else v for k, v in tensors.items()
    }
    assert_same_image_as(zoo, name, write(tensors, "named wrongly.ckpt"))


def test_an_sd2_file_without_its_unused_last_layer(zoo, write):
    tensors = without(tiny.tensors("sd2"), "cond_stage_model.model.transformer.resblocks.23.")
    assert_same_image_as(zoo, "sd2", write(tensors))


def test_leftovers_of_merging_and_training_tools_are_skipped(zoo, write):
    leftovers = [
        "conditioner.embedders.1.model.transformer.text_model.embeddings.position_ids",
        "conditioner.embedders.0.logit_scale",
        "conditioner.embedders.0.text_projection.weight",
        "cond_stage_model.transformer.text_model.embeddings.position_ids",
        "denoiser.sigmas",
        "ddim_alphas",
        "sqrt_recipm1_alphas_cumprod",
    ]
    extra = {name: torch.zeros(1) for name in leftovers}
    assert_same_image_as(zoo, "sdxl", write(tiny.tensors("sdxl") | extra))


def test_a_folder_with_half_variants_shards_pickles_and_old_names(zoo, tmp_path):
    folder = shutil.copytree(zoo.folder("sd1"), tmp_path / "model")
    networks = tiny.networks("sd1")
    for path in folder.rglob("*.safetensors"):
        path.unlink()
    networks["unet"].save_pretrained(folder / "unet", variant="fp16", max_shard_size="2MB")
    torch.save(
        weights.export_tensors(networks["vae"], {}, "old_vae"),
        folder / "vae/diffusion_pytorch_model.bin",
    )
    clip = {
        f"text_model.{k}": v
        for k, v in weights.export_tensors(networks["text_encoder"], {}, "clip").items()
    }
    torch.save(
        clip | {"text_model.embeddings.position_ids": torch.arange(77)},
        folder / "text_encoder/pytorch_model.bin",
    )
    config = folder / "unet/config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert len(list(folder.glob("unet/*.safetensors"))) > 1
    assert_same_image_as(zoo, "sd1", folder)


@pytest.mark.parametrize("kind", ["ldm", "diffusers file", "folder", "checkpoint"])
def test_a_standalone_vae_replaces_the_models_own(zoo, write, kind):
    tensors = tiny.tensors("sd1")
    ldm = {k.removeprefix(VAE): v for k, v in tensors.items() if k.startswith(VAE)}
    vae = {
        "ldm": write(ldm | {"loss.logvar": torch.zeros(())}, "vae.safetensors"),
        "diffusers file": zoo.folder("sd1") / "vae/diffusion_pytorch_model.safetensors",
        "folder": zoo.folder("sd1") / "vae",
        "checkpoint": zoo.file("sd1"),
    }[kind]
    tensors[f"{VAE}decoder.conv_out.weight"] = torch.zeros(3, 32, 3, 3)
    assert_same_image_as(
        zoo, "sd1", write(without(tensors, VAE) if kind == "ldm" else tensors), vae
    )


def test_markers_metadata_and_scheduler_configs_tell_the_prediction(zoo, write, tmp_path):
    def stated_by(path):
        return identify(path).prediction, identify(path).zero_snr

    tensors = tiny.tensors("sd1")
    marker = torch.zeros(0)
    assert stated_by(zoo.file("sd1")) == (None, False)
    assert stated_by(write(tensors | {"v_pred": marker, "ztsnr": marker.clone()})) == ("v", True)
    assert stated_by(write(tensors, **{"modelspec.prediction_type": "v"})) == ("v", False)
    folder = shutil.copytree(zoo.folder("sd1"), tmp_path / "folder")
    stated = {
        "beta_schedule": "scaled_linear",
        "prediction_type": "v_prediction",
        "rescale_betas_zero_snr": True,
    }
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(stated))
    assert stated_by(folder) == ("v", True)


@pytest.mark.parametrize(("bias", "prediction", "size"), [(-3.0, "v", 768), (0.5, "epsilon", 512)])
def test_an_sd2_file_is_probed(write, bias, prediction, size):
    path = write(tiny.tensors("sd2_inpaint") | {f"{UNET}out.2.bias": torch.full((4,), bias)})
    model = load(identify(path)).model
    assert (model.prediction, model.default_size) == (prediction, size)
    assert load(replace(identify(path), prediction="epsilon")).model.prediction == "epsilon"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: without(t, BIAS), f"'{BIAS}' is missing"),
        (lambda t: without(t, f"{UNET}out.2"), "out.2.weight' is missing"),
        (
            lambda t: t | {f"{UNET}extra.weight": torch.zeros(1)},
            f"unknown tensor '{UNET}extra.weight'",
        ),
        (lambda t: t | {"edm_vpred.sigma_max": torch.zeros(1)}, "unknown tensor 'edm_vpred"),
        (lambda t: t | {BIAS: torch.zeros(5)}, rf"'{BIAS}' has shape \[5\].*\[64\]"),
        (lambda t: t | {BIAS: torch.zeros(64, dtype=torch.int8)}, "is I8"),
        (lambda t: without(t, VAE), "no VAE.*--vae"),
        (lambda t: without(t, "cond_stage_model"), "SD 1.x, with no CLIP-L text encoder.*--clip-l"),
        (lambda t: {"lora_unet_a.lora_down.weight": torch.zeros(1)}, "looks like a LoRA"),
        (lambda t: {"weight": torch.zeros(1)}, "not a checkpoint or a diffusion model"),
    ],
)
def test_wrong_tensors_are_named(write, change, message):
    with pytest.raises(ModelError, match=message):
        load(identify(write(change(tiny.tensors("sd1")))))


@pytest.mark.parametrize("kind", ["safetensors", "zip", "legacy"])
@pytest.mark.parametrize("kept", [12, 300, -5000])
def test_a_truncated_file_says_so_in_one_line(write, kind, kept):
    tensors = {"a": torch.zeros(9000)}
    path = write(tensors)
    if kind != "safetensors":
        torch.save(tensors, path, _use_new_zipfile_serialization=kind == "zip")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"\A.*model.safetensors: truncated.*\Z"):
        identify(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (b"GGUF\x03\0\0\0", "truncated.*header ends early"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a safetensors file"),
        (b"\x80\x04K\x01.", "pickle of something else"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(content, message, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        identify(tmp_path / "model.safetensors")
