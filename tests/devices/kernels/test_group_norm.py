import pytest
import torch
from torch.nn import functional

from devices.kernels.group_norm import channels_last_group_norm


@pytest.mark.parametrize("spread", [200, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 5e-3)])
def test_the_channels_last_form_equals_torchs_and_keeps_the_layout(dtype, tolerance, spread):
    torch.manual_seed(0)
    # Values whose squares overflow fp16, with a mean well above their spread.
    x = (2000 + spread * torch.randn(2, 9, 7, 24)).to(dtype).permute(0, 3, 1, 2)
    weight, bias = torch.randn(2, 24).to(dtype)
    found = channels_last_group_norm(x, 4, weight, bias, 1e-5)
    expected = functional.group_norm(x.double(), 4, weight.double(), bias.double(), 1e-5)
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)
    assert found.dtype == dtype
    assert found.is_contiguous(memory_format=torch.channels_last)
