"""Back ends: one for each kind of device. A plug-in subclasses `Backend`."""

from devices.backends.base import Backend, UnavailableError

__all__ = ["Backend", "UnavailableError"]
