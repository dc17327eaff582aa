"""A failed pass says, by its error's type, whether the request or the device is at fault."""

import pytest
import torch

from devices.errors import DeviceError, ForwardError, OutOfMemoryError
from devices.placement import DeviceAssignment, place
from devices.runtime import Runtime
from tests.support.generation import CPU


class Projection(torch.nn.Module):
    def __init__(self, error=None):
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)
        self.error = error

    def forward(self, x):
        if self.error:
            raise self.error
        return (self.layer(x),)


def test_inputs_of_the_wrong_shape_fail_one_pass_and_the_next_one_runs():
    runner = place(Projection(), [DeviceAssignment(Runtime(CPU))])
    with pytest.raises(ForwardError):
        runner(x=torch.ones(1, 5))
    assert runner(x=torch.ones(1, 8))[0].shape == (1, 2)


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (RuntimeError("CUDA error: an illegal memory access was encountered"), DeviceError),
        (RuntimeError("vkQueueSubmit: VK_ERROR_DEVICE_LOST"), DeviceError),
        (torch.OutOfMemoryError(), OutOfMemoryError),
        (KeyError("pooled"), ForwardError),
    ],
)
def test_an_error_is_classified_by_its_cause(raised, expected):
    runner = place(Projection(raised), [DeviceAssignment(Runtime(CPU))])
    with pytest.raises(expected):
        runner(x=torch.ones(1, 8))


def test_a_device_that_can_no_longer_compute_has_failed_whatever_its_error_says():
    runner = place(Projection(), [DeviceAssignment(Runtime(CPU))])

    def broken_upload(*arguments):
        raise RuntimeError("unknown error 999")

    runner.runtime.backend.upload = broken_upload
    with pytest.raises(DeviceError, match="999"):
        runner(x=torch.ones(1, 8))
