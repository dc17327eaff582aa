"""The errors that a device can raise. It imports no torch."""


class UnknownDeviceError(ValueError):
    pass


class OutOfMemoryError(RuntimeError):
    """The call did not fit. The device is still usable, and a smaller call may succeed."""
