"""A server on split files, one of them GGUF, with little memory."""

import tomllib

import pytest

from benchmarks.reference import psnr
from tests.support import tiny_dits
from tests.support.generation import SAME, generate_pixels, load, photo, task
from tests.support.ggufs import write_gguf
from tests.support.running import encoded, environment, reply_images, run, serving

SETTINGS = """
[max_memory]
"fake:3" = "1MB"

[[workers]]
device = "fake:3"

[[workers]]
device = "fake:0"
placement = {dit = ["fake:0", "fake:1"], te = ["fake:2", "cpu", "fake:0"]}
weights = {te = ["device", "disk", "ram"]}
"""
SMALL = {"prompt": "a red circle", "width": 64, "height": 48, "steps": 3, "seed": 7, "rng": "cpu"}


@pytest.fixture(scope="module")
def denoiser(dits):
    write_gguf(
        dits.root / "Medium, Q8.gguf", tiny_dits.part_tensors("sd35")["diffusion_model"], "Q8_0"
    )
    return dits.root / "Medium, Q8.gguf"


@pytest.fixture(scope="module")
def server(dits, denoiser, plugin_folder):
    (dits.root / "a.toml").write_text(SETTINGS)
    flags = [
        f.replace("--clip-l", "--clip_l") for f in dits.flags("sd35", diffusion_model=denoiser)
    ]
    with serving(
        *flags, f"--config={dits.root / 'a.toml'}", env=environment(plugin_folder)
    ) as running:
        yield running


@pytest.mark.slow
def test_a_worker_that_the_model_does_not_fit_takes_no_jobs(server):
    assert len(reply_images(server.post("/txt2img", **SMALL, count=3))) == 3
    unfit, ready = server.workers()
    assert (unfit["state"], unfit["pid"], unfit["restarts"]) == ("unfit", None, 0)
    assert "on fake:3, where 1.0 MB is available" in unfit["error"]
    assert ready["placement"]["diffusion"] == "fake:0+fake:1"
    assert list(ready["weights"].values()) == ["device", "disk", "ram", "device", "device"]


def test_the_log_has_the_plan_as_settings(server):
    text = server.output.partition("can be kept:\n")[2]
    [worker] = tomllib.loads(text[: text.index('vae = "device"')])["workers"]
    assert worker["placement"]["diffusion"] == ["fake:0", "fake:1"]
    assert worker["weights"]["text_encoders"] == ["device", "disk", "ram"]


def test_defaults_and_parameters_are_the_familys_and_name_the_parts(server, dits, denoiser):
    response = server.post("/txt2img", **SMALL, slg={"layers": [1], "end": 0.5}, flow_shift=2)
    [image], used = reply_images(response), response.json()["settings"]
    assert (used["cfg_scale"], used["sampler"], used["scheduler"]) == (4.5, "euler", "simple")
    assert (
        "SLG scale: 2.8, Skip layers: [1], Skip layer start: 0.01, Skip layer end: 0.5, "
        "TE: sd35-clip_l.safetensors, TE: sd35-clip_g.safetensors, TE: sd35-t5xxl.safetensors, "
        'Unet: "Medium, Q8.gguf", VAE: sd35-vae.safetensors'
    ) in image.info["parameters"]
    assert psnr(reply_images(server.post("/txt2img", **used))[0], image) >= SAME
    [plain] = reply_images(server.post("/txt2img", **SMALL))
    work = task(height=48, steps=3, cfg_scale=4.5, negative_prompt="")
    expected = generate_pixels(load(dits.model("sd35", diffusion_model=denoiser)), work)
    assert psnr(plain, expected) >= SAME > psnr(image, expected)


def test_an_images_size_is_rounded_to_the_familys_rule(server):
    [image] = reply_images(server.post("/img2img", image=encoded(photo(75, 56)), steps=1))
    assert image.size == (64, 48)


@pytest.mark.parametrize(
    ("fields", "field", "message"),
    [
        ({"width": 72}, "width", "multiple of 16"),
        ({"hires": {"height": 104}}, "hires.height", "multiple of 16"),
        ({"width": 208}, "width", "at most 192"),  # its table has twelve positions a side
        ({"scheduler": "ays"}, "scheduler", "no table for SD3"),
        ({"guidance": 3}, "guidance", "use cfg_scale"),
        ({"slg": True}, "slg.layers", "between 0 and 2"),
        ({"slg": {"layers": [0], "start": 0.5}}, "slg.end", "above the start"),
        ({"negative_prompt": "cat " * 1100}, "negative_prompt", "at most 1024 tokens"),
    ],
)
def test_what_the_family_cannot_do_is_refused(server, fields, field, message):
    response = server.post("/txt2img", **SMALL | fields)
    [error] = response.json()["errors"]
    assert (response.status_code, error["field"]) == (422, field) and message in error["message"]


def test_a_missing_tokenizer_and_an_idle_setting_get_one_line(dits, tmp_path):
    offline = environment(HF_HUB_CACHE=str(tmp_path))
    lacking = run("devices", *dits.flags("z_image", tokenizer=None), env=offline).stderr
    assert "`latentd fetch`" in lacking and "--tokenizer" in lacking and lacking.count("\n") == 1
    idle = run("devices", *dits.flags("z_image"), "--prediction=v").stderr
    assert idle.endswith("Z-Image has no use for --prediction\n")
