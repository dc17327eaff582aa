"""Our OpenCL operators against torch's, on seeded random shapes, in both tilings."""

import random

import pytest
import torch
from torch.nn import functional

from devices.backends import fallbacks

pytest.importorskip("pyopencl")
from devices.backends.opencl import backend, session
from devices.backends.opencl.clblast import ClBlast
from devices.backends.opencl.tensor import download, upload

pytestmark = pytest.mark.needs("opencl")


@pytest.fixture(scope="module", params=["CPU_TILES", "GPU_TILES"])
def opened(request):
    usual = backend.session_for(0)
    if request.param == "CPU_TILES":
        return usual
    return session.Session(usual.device, session.GPU_TILES)


def same(opened, compute, *inputs):
    before = fallbacks.counted()
    with torch.inference_mode():
        expected = compute(*(each.clone() for each in inputs))
        found = download(compute(*(upload(each, opened) for each in inputs)))
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, equal_nan=True)
    assert fallbacks.counted() == before


@pytest.mark.parametrize("seed", range(12))
def test_products_of_any_size_and_stride(opened, seed):
    rng = random.Random(torch.manual_seed(seed).initial_seed())
    m, n, k = (rng.choice([1, 5, 8, 63, 130, 270]) for _ in range(3))
    a, b, bias = torch.randn(2, m, k), torch.randn(n, k), torch.randn(n)
    same(opened, functional.linear, a, b, bias)
    same(opened, lambda a, b: a.mT.contiguous().mT[1:] @ b.T.contiguous().expand(3, 1, k, n), a, b)
    same(opened, lambda c, a, b: c[1].addmm_(a[0], b.T, alpha=0.5), torch.randn(2, m, n), a, b)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_of_any_geometry(opened, seed):
    rng = random.Random(torch.manual_seed(seed).initial_seed())
    rank, groups = rng.choice([2, 2, 3]), rng.choice([1, 1, 3])
    stride, padding, gap, side = ([rng.randint(1, 3) for _ in range(rank)] for _ in range(4))
    x = torch.randn(2, 6, *(rng.randint(7, 20) for _ in range(rank)))
    convolve = getattr(functional, f"conv{rank}d")
    given = x, torch.randn(9, 6 // groups, *side), torch.randn(9)
    same(opened, lambda *t: convolve(*t, stride, [p - 1 for p in padding], gap, groups), *given)


OPERATIONS = {
    "broadcast": lambda x, i: (x.permute(2, 0, 1) - x[0, :, 0]) / 3 + i[0, 0],
    "promotion": lambda x, i: (i * 2 + (i > 3)) / 2 + x[:, :1, :5].half().float()[:2, 0],
    "nan": lambda x, i: (x.log().clamp(-1, 1).relu()).amax(1),
    "softmax": lambda x, i: (x * 30).masked_fill(x < -1, -torch.inf).softmax(-1).softmax(1),
    "sums": lambda x, i: x.mean((0, 2), keepdim=True) + x.norm(dim=1, keepdim=True) + i.sum(),
    "argmax": lambda x, i: torch.stack([i.clamp(max=2).argmax(0), i.max(0).values, i.any(0)]),
    "index": lambda x, i: x[:, i - 7, 3:][..., ::2] + x[i.clamp(max=2), :, i][1, 2, 3],
    "mask": lambda x, i: x[x[:, 0, 0] > -9][1],
    "pad": lambda x, i: functional.pad(x, (2, -3, -1, 4), value=0.5).repeat(2, 1, 2, 1),
    "bits": lambda x, i: ((i.to(torch.uint8) << 5 | 3) >> 1 & 247).view(torch.int8).sub_(99),
    "bf16": lambda x, i: x.bfloat16() * 3,
    "shuffle": lambda x, i: functional.pixel_unshuffle(x[:, :6, :1100], 2),
    "norm": lambda x, i: functional.group_norm(x + 50, 1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operators(opened, name):
    torch.manual_seed(0)
    same(opened, OPERATIONS[name], torch.randn(3, 7, 1101), torch.randint(7, (2, 5)))


def test_a_host_tensor_that_is_changed_in_place_gets_the_devices_values(opened):
    host = torch.ones(3)
    with torch.inference_mode():
        host.add_(upload(torch.arange(3.0), opened))
    assert host.tolist() == [1, 2, 3]


@pytest.mark.needs("clblast")
def test_clblast_takes_the_dense_products():
    opened, statuses = session.Session(backend.session_for(0).device), []
    opened.blas = ClBlast(opened)
    gemm = opened.blas._gemm
    opened.blas._gemm = lambda *arguments: statuses.append(gemm(*arguments)) or statuses[-1]
    a, b = torch.randn(3, 9, 20), torch.randn(14, 20)
    same(opened, lambda a, b, bias: functional.linear(a[1:], b, bias), a, b, torch.randn(14))
    same(opened, lambda a, b: a[..., ::2] @ b[4:], a, b)
    assert statuses == [0]
