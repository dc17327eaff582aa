"""The kernels that work on a piece at a time, against torch's."""

import pytest
import torch
from torch.nn import functional

from devices.kernels import attention, im2col


@pytest.mark.parametrize("kind", ["none", "causal", "rows", "keys"])
def test_attention_in_chunks_equals_torchs(kind, monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 2 * 4 * 23 * 5)
    query = torch.randn(2, 4, 23, 8)
    key, value = torch.randn(2, 2, 2, 23, 8)
    masks = {"rows": torch.randn(23, 23), "keys": torch.arange(23).lt(9).expand(2, 1, 1, 23)}
    options = {
        "attn_mask": masks.get(kind),
        "is_causal": kind == "causal",
        "scale": 0.3,
        "enable_gqa": True,
    }
    expected = functional.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(attention.chunked_attention(query, key, value, **options), expected)


def test_im2col_in_bands_equals_torchs_convolution(monkeypatch):
    monkeypatch.setattr(im2col, "VALUES_AT_ONCE", 2000)
    tensors = torch.randn(2, 4, 21, 9), torch.randn(6, 2, 3, 3), torch.randn(6)
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    expected = functional.conv2d(*tensors, **geometry)
    torch.testing.assert_close(im2col.convolve(*tensors, **geometry), expected)
