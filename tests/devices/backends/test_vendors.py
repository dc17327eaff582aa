"""The vendors' limits, as their sources state them, on stand-ins."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from devices.backends.vendors import Mps, Musa, Rocm, Xpu
from devices.kernels import attention, im2col


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Mps, "Invalid buffer size: 18.00 GB"),
        (Mps, "MPS backend out of memory (MPS allocated: 9 GB"),
        (Xpu, "level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
        (Rocm, "miopenStatusAllocFailed"),
    ],
)
def test_out_of_memory_in_each_vendors_words(backend, message):
    assert backend().is_out_of_memory(RuntimeError(message))
    assert not backend().is_out_of_memory(RuntimeError("device lost"))


def fused_heads(backend, dtype=torch.half, causal=False):
    heads = (torch.empty(1, 1, 1, size, dtype=dtype) for size in (40, 64, 160, 512, 640))
    return [each.shape[-1] for each in heads if backend().fuses(each, each, None, causal)]


def test_attention_is_fused_only_within_each_vendors_limits(monkeypatch):
    card = SimpleNamespace(major=2, minor=2)
    monkeypatch.setattr(torch, "musa", SimpleNamespace(get_device_properties=lambda _: card), False)
    assert fused_heads(Musa) == [40, 64, 160] and not fused_heads(Musa, torch.float32)
    card.minor = 1
    assert not fused_heads(Musa)
    assert fused_heads(Xpu) == [40, 64, 160, 512]
    assert fused_heads(Mps) == [64] * (torch.__version__ >= "2.13")
    assert not fused_heads(Mps, causal=True) and not fused_heads(Rocm)


@pytest.mark.parametrize("kind", ["none", "causal", "rows", "keys"])
def test_attention_in_chunks_equals_torchs(kind, monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 2 * 4 * 23 * 5)
    query, (key, value) = torch.randn(2, 4, 23, 8), torch.randn(2, 2, 2, 23, 8)
    masks = {"rows": torch.randn(23, 23), "keys": torch.arange(23).lt(9).expand(2, 1, 1, 23)}
    given = {"attn_mask": masks.get(kind), "is_causal": kind == "causal", "enable_gqa": True}
    expected = functional.scaled_dot_product_attention(query, key, value, scale=0.3, **given)
    torch.testing.assert_close(
        attention.chunked_attention(query, key, value, scale=0.3, **given), expected
    )


def test_unfolding_in_bands_equals_torchs_convolution(monkeypatch):
    monkeypatch.setattr(im2col, "VALUES_AT_ONCE", 2000)
    given = (
        torch.randn(2, 4, 21, 9),
        torch.randn(6, 2, 3, 3),
        torch.randn(6),
        (2, 1),
        (1, 2),
        (1, 2),
        2,
    )
    torch.testing.assert_close(im2col.convolve(*given), functional.conv2d(*given))
