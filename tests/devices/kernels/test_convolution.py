import copy
import random

import pytest
import torch
from torch import nn

from devices.backends import cpu as cpu_backend
from devices.errors import OutOfMemoryError
from devices.kernels import winograd
from devices.layers.modules import Conv, LayerConfig, MemoryBudget
from devices.placement import DeviceAssignment, place
from devices.runtime import Runtime
from tests.support.generation import CPU


@pytest.fixture(autouse=True)
def without_the_c_kernels(monkeypatch):
    monkeypatch.setattr(cpu_backend, "library", lambda: "not installed")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(64, 64, 3, padding=1), nn.Linear(16, 8)

    def forward(self, x):
        return (self.linear(self.conv(x)),)


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_winograd_equals_direct_convolution_at_any_shape(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(winograd, "TILES_AT_ONCE", rng.choice([1, 7, 40, 512]))
    conv = nn.Conv2d(rng.randint(1, 9), rng.randint(1, 9), 3, padding=1, bias=seed % 3 > 0)
    x = torch.randn(rng.randint(1, 5), conv.in_channels, rng.randint(1, 30), rng.randint(1, 30))
    result = winograd.convolve(x, winograd.transform_weight(conv.weight), conv.bias)
    torch.testing.assert_close(result, conv(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "geometry", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"kernel_size": 1}]
)
@torch.no_grad()
def test_other_convolutions_stay_direct(geometry):
    plain, x = (
        nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1} | geometry),
        torch.randn(1, 128, 16, 16),
    )
    ours = Conv(plain, LayerConfig(torch.Tensor.float, True, MemoryBudget(2**30)))
    torch.testing.assert_close(ours(x), plain(x), atol=1e-5, rtol=0)


@torch.no_grad()
def test_winograd_keeps_within_its_budget():
    plain, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 16, 16)
    kernels = LayerConfig(torch.Tensor.float, True, MemoryBudget(64 * 64 * 36 * 4))
    layers = [Conv(plain, kernels), Conv(plain, kernels)]
    for layer in layers:
        torch.testing.assert_close(layer(x), plain(x), atol=1e-4, rtol=0)
    assert [layer.transformed is not None for layer in layers] == [True, False]


def crash(*arguments):
    raise RuntimeError("illegal instruction")


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda *_: torch.ones(2, 72, 18, 17), "differs"), (crash, "illegal")]
)
def test_a_wrong_kernel_is_replaced_by_the_plain_one_and_reported(
    fault, reason, monkeypatch, caplog
):
    monkeypatch.setattr(winograd, "convolve", fault)
    net, x, runtime = Net(), torch.randn(1, 64, 16, 16), Runtime(CPU)
    torch.testing.assert_close(place(copy.deepcopy(net), [DeviceAssignment(runtime)])(x=x), net(x))
    assert runtime.kernels["winograd"].startswith(f"off: {reason}")
    assert runtime.kernels["channels_last"] == "on"
    assert "plain kernel instead of winograd" in caplog.text


@pytest.mark.parametrize(
    ("options", "used"),
    [({}, True), ({"tuned": False}, False), ({"precision_name": "bf16"}, False)],
)
def test_winograd_is_the_default_in_fp32_only(options, used):
    net = Net()
    place(net, [DeviceAssignment(Runtime(CPU, **options))])(x=torch.randn(1, 64, 16, 16))
    assert (net.conv.transformed is not None) == used


def test_half_precision_spares_exact_inputs_and_networks_that_overflow():
    class Echo(nn.Module):
        def forward(self, x, timestep):
            return x * 1000, timestep

    inputs = {"x": torch.tensor([128.0]), "timestep": torch.tensor([998.37])}
    runtime = Runtime(CPU, "fp16")
    overflowed, timestep = place(Echo(), [DeviceAssignment(runtime)], exact_inputs=["timestep"])(
        **inputs
    )
    assert overflowed.isinf() and timestep == inputs["timestep"]
    assert place(Echo(), [DeviceAssignment(runtime)], overflows_fp16=True)(**inputs)[0] == 128_000


def test_the_cpu_allocators_refusal_is_an_out_of_memory_error():
    class Greedy(nn.Module):
        def forward(self):
            return (torch.empty(2**58),)

    with pytest.raises(OutOfMemoryError, match="cpu"):
        place(Greedy(), [DeviceAssignment(Runtime(CPU))])()
