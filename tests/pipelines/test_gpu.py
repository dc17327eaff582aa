import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.reference import psnr
from devices.discovery import discover
from devices.layers import Kernels, install
from pipelines.catalog import demo
from pipelines.catalog.identify import identify
from pipelines.networks.denoisers import UNet
from tests.support import tiny
from tests.support.drawing import SAME, demo_pipeline, draw, load, task


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "floor"), [("fp32", SAME), ("fp16", 30), ("bf16", 25)])
def test_the_tuned_gpu_path_draws_the_cpus_picture(precision, floor):
    pipeline = load(identify(demo.FOLDER), device=discover().devices[0], precision_name=precision)
    for work in (task(), task(prompt="a blue square", seed=2), task(prompt="a green BREAK square")):
        assert psnr(draw(pipeline, work), draw(demo_pipeline(), work)) >= floor
    assert set(pipeline.diffusion.run.runtime.kernels.values()) == {"on"}


class NothingFromTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert all(x.is_meta for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)), func
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("name", "text_width"), [("sd1", 64), ("sd2", 64), ("sdxl", 192)])
def test_a_half_precision_pass_never_touches_the_host_so_a_graph_can_hold_it(name, text_width):
    """Meta tensors have no values, so any read that would wait for a GPU raises."""

    def half(*shape):
        return torch.empty(shape, device="meta", dtype=torch.float16)

    kernels = Kernels(lambda tensor: tensor.to("meta", torch.float16), channels_last=True)
    denoiser = install(UNet(copy.deepcopy(tiny.networks(name)["unet"])), kernels, int)
    inputs = half(2, 4, 9, 8), half(2).float(), half(2, 154, text_width), half(2, 154)
    with NothingFromTheHost(), torch.no_grad():
        (output,) = denoiser(*inputs, pooled=half(2, 128), sizes=half(2, 6).float())
    assert (output.shape, output.dtype) == ((2, 4, 9, 8), torch.float16)
