"""Chooses the transport for a new child process."""

from server.ipc.ray_transport import RayTransport
from server.ipc.transport import LocalTransport, Target, Transport


def open_transport(target: Target, node: str, ray_address: str | None) -> Transport:
    """Run `target` in a child process on a Ray node, or on this machine if `node` is empty."""
    if node:
        return RayTransport(target, node, ray_address)
    return LocalTransport(target)
