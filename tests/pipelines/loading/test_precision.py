"""Weights scaled until fp16 overflows, as the real ones do, under a GPU's policy."""

import re
from collections import defaultdict

import pytest
import torch

from benchmarks.reference import psnr
from devices.placement import DeviceAssignment
from devices.precision import PrecisionPolicy, policy
from devices.runtime import Runtime
from pipelines.checkpoints.identify import identify
from pipelines.errors import NotFiniteError
from pipelines.loading.pipeline import load_pipeline
from tests.support import tiny, tiny_dits
from tests.support.generation import CPU, generate_pixels, task
from tests.support.ggufs import write_gguf

CASES = [  # the model, the setting that takes the part, its component, and the layers to scale
    ("sdxl", "vae", "vae", r"decoder\.up\.1\.block\.0\.conv1\.weight"),
    ("chroma", "t5xxl", "text_encoder", r"block\.0.*wi_1"),
    ("qwen_image", "llm", "text_encoder", r"layers\.0\.mlp\.down_proj"),
    ("qwen_image", "diffusion_model", "diffusion", r"blocks\.0\.img_mlp\.net\.2\.weight"),
    ("z_image", "diffusion_model", "diffusion", r"^layers\.0\.feed_forward\.w3"),
    ("flux_schnell", "diffusion_model", "diffusion", r"double_blocks\.0\.img_mlp\.2\.weight"),
]


def generated(model, component, chosen):
    runtime = Runtime(CPU)
    runtime.policy, plain = chosen, [DeviceAssignment(Runtime(CPU))]
    runtime.kernels["winograd"] = "off"
    pipeline = load_pipeline(
        model, defaultdict(lambda: plain, {component: [DeviceAssignment(runtime)]})
    )
    return generate_pixels(pipeline, task(steps=2, cfg_scale=1, width=32, height=32))


@pytest.mark.parametrize("kind", ["BF16", "Q4_K"])
@pytest.mark.parametrize(("name", "slot", "component", "layers"), CASES, ids=lambda v: v[:10])
@pytest.mark.slow
def test_the_policy_avoids_an_overflow_that_fp16_has(
    zoo, dits, name, slot, component, layers, kind, tmp_path
):
    if name == "sdxl":
        tensors = {k: v for k, v in tiny.tensors(name).items() if k.startswith("first_stage")}
    else:
        tensors = {k: v for k, v in tiny_dits.part_tensors(name)[slot].items() if "visual" not in k}
    scaled = {k: v.float() * (2**17 if re.search(layers, k) else 1) for k, v in tensors.items()}
    write_gguf(path := tmp_path / "a", scaled, kind)
    model = identify(zoo.file(name), path) if name == "sdxl" else dits.model(name, **{slot: path})
    exact = generated(model, component, policy("fp32", has_bf16=True))
    assert psnr(generated(model, component, policy("fp16", has_bf16=False)), exact) >= 45
    assert psnr(generated(model, component, policy("fp16", has_bf16=True)), exact) >= 25
    try:
        assert (
            psnr(generated(model, component, PrecisionPolicy(torch.half, torch.half)), exact) < 25
        )
    except NotFiniteError as error:
        assert component in str(error)


@pytest.mark.parametrize("name", ["flux", "chroma", "qwen_image", "z_image"])
def test_timesteps_that_bf16_cannot_tell_apart_stay_apart(dits, name):
    assignments = [DeviceAssignment(Runtime(CPU, "bf16"))]
    run = load_pipeline(dits.model(name), defaultdict(lambda: assignments)).diffusion.run
    inputs = {"latent": torch.ones(1, 16, 4, 4), "context": torch.ones(1, 3, 256)}
    if name == "flux":
        inputs |= {"pooled": torch.ones(1, 64), "guidance": torch.tensor([3.5])}
    early, late = (run(timestep=torch.tensor([time]), **inputs)[0] for time in (937.0, 937.9))
    assert not torch.equal(early, late)
