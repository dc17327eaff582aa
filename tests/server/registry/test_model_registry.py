"""A models folder, as people have them."""

import os
import shutil

import pytest

from benchmarks.reference import psnr
from pipelines.errors import AdapterError
from server.config.settings import load_settings
from server.errors import StartupError
from server.registry.model_registry import ModelRegistry
from tests.support.generation import SAME, generate_pixels, opened, task
from tests.support.judge import describe
from tests.support.running import reply_images


@pytest.fixture
def registry_of(tmp_path):
    """Link files into a models folder, and return a registry of it."""

    def linked(files, **settings):
        for name, path in files.items():
            (tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "models" / name).symlink_to(path)
        return ModelRegistry(load_settings({"models_dir": tmp_path / "models"} | settings))

    return linked


def parts(registry, name):
    return sorted(part for _, part in registry.find(name).served.model.part_names)


def test_a1111s_layout(registry_of, zoo, tmp_path):
    page = tmp_path / "page"
    page.write_text("<!DOCTYPE html>")
    (zoo.folder("sd2") / "model_index.json").write_text("{}")
    registry = registry_of(
        {
            "Stable-diffusion/a bad.ckpt": page,
            "Stable-diffusion/xl/Pöny.v1.SAFETENSORS": zoo.file("sdxl"),
            "Stable-diffusion/folder": zoo.folder("sd2"),
            "Stable-diffusion/loop": tmp_path / "models/Stable-diffusion",
            "Stable-diffusion/gone.safetensors": tmp_path / "nothing",
            "Stable-diffusion/big.safetensors": zoo.upscaler(),
            "Lora/style.safetensors": page,
            "GFPGAN/face.pth": page,
            "../embeddings/cat.pt": page,
        }
    )
    listed = {each.name: each.error or each.served.model.family.name for each in registry.listing()}
    assert list(listed) == ["folder", "a bad", "big", "gone", "xl/Pöny.v1"]
    assert listed["a bad"].startswith("it is a web page") and "upscaler" in listed["big"]
    assert str(tmp_path) not in str(listed) and listed["xl/Pöny.v1"] == "sdxl"
    libraries = registry.default.served.libraries
    assert [file.name for file in libraries["loras"].files()] == ["style"]
    assert [file.name for file in libraries["embeddings"].files()] == ["cat"]
    for spelling in ("pöny.v1", "xl\\Pöny.v1.safetensors"):
        assert registry.find(spelling).name == "xl/Pöny.v1"
    for wrong in (str(zoo.file("sd1")), "../models/Stable-diffusion/folder", "a bad", ""):
        with pytest.raises(AdapterError):
            registry.find(wrong)


def test_bare_denoisers_find_their_parts_in_comfyuis_layout(registry_of, zoo, dits):
    flux, sd3, qwen = (dits.files(name) for name in ("flux", "sd35", "qwen_image"))
    files = {
        "checkpoints/old.safetensors": zoo.file("sd1"),
        "unet/flux.safetensors": flux["diffusion_model"],
        "diffusion_models/sd3.safetensors": sd3["diffusion_model"],
        "diffusion_models/qwen.safetensors": qwen["diffusion_model"],
        "clip/a.safetensors": sd3["clip_g"],
        "clip/b.safetensors": sd3["clip_l"],
        "text_encoders/t5.safetensors": flux["t5xxl"],
        "vae/3_sd3.safetensors": sd3["vae"],
        "vae/ae.safetensors": flux["vae"],
        "loose.safetensors": qwen["vae"],
    }
    registry = registry_of(files, model="old")
    assert [each.name for each in registry.listing()] == ["old", "flux", "qwen", "sd3"]
    assert parts(registry, "flux") == [f"{n}.safetensors" for n in ("ae", "b", "t5")]
    assert parts(registry, "sd3") == [f"{n}.safetensors" for n in ("3_sd3", "a", "b", "t5")]
    with pytest.raises(AdapterError, match=r"has no Qwen2\.5 text encoder"):
        registry.find("qwen")
    before = registry.find("flux")
    other = registry_of(
        {"text_encoders/llm.safetensors": qwen["llm"]},
        models={"flux": {"vae": "3_sd3"}},
        model="old",
    )
    assert parts(registry, "qwen") == ["llm.safetensors", "loose.safetensors"]
    assert registry.find("flux") is before and "3_sd3.safetensors" in parts(other, "flux")


def test_a_replaced_file_is_another_model_and_equal_names_are_told_apart(
    registry_of, zoo, tmp_path
):
    registry = registry_of(
        {"a.safetensors": zoo.file("sd1"), "checkpoints/b.ckpt": zoo.file("sd2")}
    )
    shutil.copy(zoo.file("sd1"), path := tmp_path / "models/checkpoints/b.safetensors")
    first = registry.find("b")
    assert [registry.find(n).served.model.family.name for n in ("b", "b.ckpt")] == ["sd1", "sd2"]
    os.utime(path, (1, 1))
    assert registry.find("b") is not first
    default = registry.default
    (tmp_path / "models/a.safetensors").unlink()
    assert registry.default is default
    registry_of({"a.safetensors": zoo.file("sdxl"), "unet/b.safetensors": zoo.file("sdxl")})
    families = {each.title: each.served.model.family.name for each in registry.listing()}
    assert families == {
        "a.safetensors": "sdxl",
        "checkpoints/b.safetensors": "sd1",
        "checkpoints/b.ckpt": "sd2",
        "unet/b.safetensors": "sdxl",
    }
    with pytest.raises(AdapterError, match="must be one of"):
        registry.find("b")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"absent": {"vae": "x"}}, "models.absent: no such model"),
        ({"a": {"pinned": {"sampler": "x"}}}, "euler"),
    ],
)
def test_a_wrong_table_stops_the_start(registry_of, zoo, table, message):
    with pytest.raises(StartupError, match=message):
        registry_of({"a.safetensors": zoo.file("sd1")}, models=table)


def test_a_request_names_a_model_with_its_defaults_and_pins(front, zoo):
    listed = {each["name"]: each for each in front.http.get("/models").json()["models"]}
    assert list(listed) == ["demo", "small", "distilled"]
    assert listed["demo"]["default"] and listed["distilled"]["defaults"]["sampler"] == "lcm"
    job = front.post("/jobs", prompt="a cat", model="distilled", cfg_scale=7, steps=3, seed=1)
    assert front.answers("/readyz")
    [circle] = reply_images(front.post("/txt2img", prompt="a red circle", seed=1))
    ours = front.http.get(f"{job.headers['Location']}/images/0?wait=1")
    fields = {
        "steps": 3,
        "cfg_scale": 1,
        "width": 32,
        "height": 32,
        "scheduler": "lcm",
        "rng": "cuda",
    }
    expected = generate_pixels(
        zoo.pipeline("sd1", "file", "v"), task("lcm", prompt="a cat", seed=1, **fields)
    )
    assert psnr(opened(ours.content), expected) >= SAME
    assert describe(circle)[:2] == ("red", "circle")
    refusal = front.post("/txt2img", prompt="", model=str(zoo.file("sd1")))
    assert refusal.status_code == 422 and "'small'" in refusal.json()["detail"]
