"""The errors that a device can raise. It imports no torch."""


class UnknownDeviceError(ValueError):
    """A setting names a device that this machine does not have."""


class OutOfMemoryError(RuntimeError):
    """The call did not fit. The device is still usable, and a smaller call may succeed."""


class ForwardError(RuntimeError):
    """A forward pass failed on its inputs. The device still works, so only that request fails."""


class DeviceError(RuntimeError):
    """The device failed and cannot be trusted again, so the worker that uses it must end."""
