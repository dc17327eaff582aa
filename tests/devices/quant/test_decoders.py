from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from torch import nn

from devices.layers.modules import LayerConfig, replace_layers
from devices.layers.weight import WeightStorage
from devices.quant.methods import QUANT_METHODS, fp8
from devices.quant.tensor import QuantizedTensor, to_dense


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def quantized(kind, *shape):
    torch.manual_seed(0)
    scale = torch.rand(shape[0]) if kind in fp8.METHODS else None
    return replace(QuantizedTensor.quantize(torch.randn(shape), kind), scale=scale)


# Those of its own types that it has a class for. BF16 is no block format.
GGUF_TYPES = [name for name in gguf.GGMLQuantizationType.__members__ if hasattr(gguf.quants, name)]


@pytest.mark.parametrize("kind", [name for name in GGUF_TYPES if name != "BF16"])
def test_any_bytes_decode_exactly_as_the_gguf_package_decodes_them(kind):
    blocks = random_bytes(500, QUANT_METHODS[kind].block_bytes)
    before = blocks.clone()
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind])
    np.testing.assert_array_equal(QUANT_METHODS[kind].dequantize(blocks, {}).numpy(), expected)
    assert torch.equal(blocks, before)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)]
)
def test_every_fp8_number_decodes_as_torch_decodes_it(kind, dtype):
    every = torch.arange(256, dtype=torch.uint8)[:, None]
    expected = every.view(dtype).float()
    decoded = QUANT_METHODS[kind].dequantize(every, {})
    assert torch.equal(decoded[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize(
    ("kind", "columns", "step"), [("Q4_K", 320, 4), ("Q8_0", 64, 1), ("F8_E4M3", 5, 1)]
)
def test_rows_can_be_cut_and_rolled_without_decoding(kind, columns, step):
    weight = quantized(kind, 24, columns)
    assert weight.row_step == step
    assert torch.equal(to_dense(weight[8:20]), to_dense(weight)[8:20])
    assert torch.equal(to_dense(weight.rolled(12)), to_dense(weight).roll(12, 0))


@pytest.mark.parametrize("residency", ["device", "ram"])
@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K", "F8_E4M3"])
@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda: nn.Linear(320, 200), torch.randn(2, 3, 320)),
        (lambda: nn.Conv2d(64, 16, 3, padding=1), torch.randn(1, 64, 5, 5)),
        (lambda: nn.Embedding(300, 256), torch.tensor([[299, 0, 7], [7, 7, 1]])),
    ],
    ids=["linear", "conv", "table"],
)
@torch.no_grad()
def test_a_layer_computes_with_exactly_the_decoded_weight(layer, x, kind, residency):
    plain = layer()
    weight = quantized(kind, *plain.weight.shape)
    plain.weight.copy_(to_dense(weight))
    expected = plain(x)
    del plain.weight
    plain.weight = weight
    kernels = LayerConfig(
        torch.Tensor.float, storage=WeightStorage(residency=residency, chunk_values=20_000)
    )
    torch.testing.assert_close(
        replace_layers(plain, kernels, int)(x), expected, atol=1e-4, rtol=1e-5
    )
