from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.reference import psnr
from devices.placement import DeviceAssignment
from devices.runtime import Runtime
from pipelines.checkpoints.identify import identify
from pipelines.configs.upscalers import identify_upscaler
from pipelines.loading.pipeline import load_pipeline
from pipelines.tasks import Hires
from tests.support.fake_backend import OPERATIONS
from tests.support.generation import CPU, SAME, generate_pixels, load, photo, task

# For each component, the shape of a weight that no other has.
TELLTALES = {
    "text_encoder": (64, 256),
    "text_encoder_2": (512, 128),
    "diffusion": (64, 9, 3, 3),
    "vae": (3, 32, 3, 3),
    "upscaler": (12, 16, 3, 3),
}


def test_the_test_device_does_raise_when_devices_mix(fake_devices):
    first, second = (Runtime(d).upload(torch.float32, torch.ones(2, 2)) for d in fake_devices[:2])
    with pytest.raises(RuntimeError, match="different devices"):
        first + second
    with pytest.raises(RuntimeError, match="different devices"):
        functional.linear(torch.ones(2, 2), first)


@pytest.mark.parametrize("shift", [0, 1])
def test_every_component_computes_on_its_own_device(zoo, fake_devices, shift):
    model, upscaler = identify(zoo.file("sdxl_inpaint")), identify_upscaler(zoo.upscaler())
    devices = [*fake_devices, CPU][shift:] + fake_devices[:shift]
    placement = dict(zip(TELLTALES, devices, strict=True))
    pipeline = load_pipeline(
        model, {part: [DeviceAssignment(Runtime(on))] for part, on in placement.items()}, upscaler
    )
    image = photo(64, 64)
    work = task(
        prompt="a (red) BREAK circle",
        steps=2,
        width=32,
        height=32,
        hires=Hires(64, 64, 1, 0.5, "Double"),
    )
    work = replace(work, image=np.asarray(image), mask=np.asarray(image.convert("L")), strength=0.9)
    assert (
        psnr(generate_pixels(pipeline, work), generate_pixels(load(model, upscaler), work)) >= SAME
    )
    for part in ("diffusion", "vae", "upscaler", "text_encoder_2"):
        ran_on = {device for device, shape in OPERATIONS if shape == TELLTALES[part]}
        assert ran_on == {placement[part].name} - {"cpu"}, part
    assert OPERATIONS[placement["text_encoder"].name, TELLTALES["text_encoder"]] > 0
