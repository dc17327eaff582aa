"""Turns an /img2vid request into a task."""

from server.admission import admit_filming

__all__ = ["admit_filming"]
