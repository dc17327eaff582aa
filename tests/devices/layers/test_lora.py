"""Every weight storage, kernel and kind of adapter, on one layer."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from devices.layers.lora import LoraPatch
from devices.placement import BlockStack, DeviceAssignment, place
from devices.quant.tensor import QuantizedTensor, to_dense
from devices.runtime import Runtime
from pipelines.formats.key_map import TensorSource
from pipelines.lora.deltas import fit_to_layer, read_delta
from pipelines.lora.entries import LoraEntry
from tests.support.adapters import KINDS, adapter_for
from tests.support.drawing import CPU

ROLES = {"lora_up.weight": "up", "lora_down.weight": "down", "lora_mid.weight": "mid"}
ROLES |= {"dora_scale": "magnitude", "lora_B.bias": "up_bias"}
KERNELS = {  # the layer, its input, and whether the tuned kernels are on
    "linear": (partial(nn.Linear, 64, 64), (3, 5, 64), True),
    "direct": (partial(nn.Conv2d, 64, 64, 3, padding=1), (3, 64, 4, 4), False),
    "strided": (partial(nn.Conv2d, 64, 32, 3, stride=2, bias=False), (3, 64, 7, 7), True),
    "winograd": (partial(nn.Conv2d, 64, 64, 3, padding=1), (3, 64, 28, 28), True),
}
STORAGES = [
    ("F32", "device"),
    ("F16", "ram"),
    ("F16", "disk"),
    ("Q4_K", "device"),
    ("Q8_0", "disk"),
    ("F8_E4M3", "device"),
]


class One(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return (self.layer(x),)


def placed(layer, kind="F32", residency="device", **options):
    """The runner, and the layer as it really is once stored."""
    values = layer.weight.data.half() if kind == "F16" else layer.weight.data
    if kind not in ("F32", "F16"):
        values = QuantizedTensor.quantize(values, kind)
    layer.weight.data, stored = to_dense(values).float(), copy.deepcopy(layer)
    del stored.weight
    stored.weight = values if isinstance(values, QuantizedTensor) else nn.Parameter(values)
    module = One(stored)
    return place(
        module, [DeviceAssignment(Runtime(CPU, **options), residency)], stack=BlockStack(module, [])
    ), layer


def patch_for(runner, layer, kind):
    tensors, delta, bias = adapter_for(kind, layer.weight.data)
    change = read_delta(
        LoraEntry("a", {ROLES.get(k, k): v for k, v in tensors.items()}), lambda t: t
    )
    return (
        LoraPatch({runner.module.layer: fit_to_layer(change, "a", TensorSource(""), delta.shape)}),
        delta,
        bias,
    )


def by_definition(layer, x, *added):
    changed = copy.deepcopy(layer)
    changed.bias = nn.Parameter(
        torch.zeros(len(layer.weight)) if layer.bias is None else changed.bias
    )
    for (_, delta, bias), strength in added:
        changed.weight.data += strength * delta
        changed.bias.data += strength * bias
    return changed(x).detach()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("storage", "residency"), STORAGES)
@pytest.mark.parametrize("mode", ["runtime", "merged"])
def test_every_kind_alone_together_and_row_by_row(kernel, storage, residency, mode):
    torch.manual_seed(0)
    build, shape, tuned = KERNELS[kernel]
    (runner, layer), x = (
        placed(build(), storage, residency, tuned=tuned, lora_mode=mode),
        torch.randn(shape),
    )
    [first], other = runner(x=x), patch_for(runner, layer, "lora")
    close = partial(torch.testing.assert_close, atol=5e-4, rtol=1e-4)
    for kind in KINDS:
        own = patch_for(runner, layer, kind)
        both, alone = ((own[0], 0.7), (other[0], -0.4)), ((own[0], 1.0),)
        close(runner([both] * 3, x=x)[0], by_definition(layer, x, (own, 0.7), (other, -0.4)))
        [mixed] = runner([alone, (), both], x=x)
        close(mixed[:1], by_definition(layer, x[:1], (own, 1)))
        close(mixed[2:], by_definition(layer, x[2:], (own, 0.7), (other, -0.4)))
        assert torch.equal(mixed[1], first[1]) and not torch.allclose(mixed[0], first[0], atol=0.01)
    assert torch.equal(runner(x=x)[0], first)


@pytest.mark.parametrize(
    ("storage", "options", "merges"),
    [
        ("F32", {}, [False, True, True, False, True]),
        ("Q4_K", {}, [False] * 5),
        ("F32", {"spare": 1000}, [False] * 5),
        ("F32", {"lora_mode": "runtime"}, [False] * 5),
        ("Q4_K", {"lora_mode": "merged"}, [True, True, True, False, True]),
    ],
)
def test_it_merges_while_all_rows_agree_and_the_copy_has_room(
    storage, options, merges, monkeypatch
):
    runner, layer = placed(nn.Linear(64, 64), storage, **options)
    patches, extra, found = ((patch_for(runner, layer, "lora")[0], 1.0),), [], []
    project = runner.module.layer.project
    monkeypatch.setattr(runner.module.layer, "project", lambda *a: extra.append(a) or project(*a))
    for rows in ([patches] * 2, [patches] * 2, [patches] * 2, [patches, ()], [patches] * 2):
        extra.clear()
        runner(rows, x=torch.ones(2, 64))
        found.append(not extra)
    assert found == merges
