"""A pipe to a child process, on this machine or on a Ray node. Every call may block."""

import multiprocessing
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Protocol

Target = Callable[..., None]  # it gets its end of the pipe, and the first message as arguments


class Transport(Protocol):
    pid: int | None
    failure: str | None  # why the child could not be reached

    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes:
        """Raises EOFError or OSError once the child has gone."""

    def kill(self) -> None:
        """This one does not block."""

    def wait(self) -> int | None:
        """The exit code, where it is known."""


class LocalTransport:
    failure: str | None = None

    def __init__(self, target: Target) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._pipe, far_end = spawning.Pipe()
        self._process = spawning.Process(target=_enter, args=(far_end, target))
        self._process.start()
        # At exit multiprocessing waits for its children, after it has run this.
        Finalize(self, self._process.kill, exitpriority=0)
        far_end.close()
        self.pid = self._process.pid
        self._waiting = threading.Lock()

    def send(self, data: bytes) -> None:
        self._pipe.send_bytes(data)

    def receive(self) -> bytes:
        return self._pipe.recv_bytes()

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int | None:
        with self._waiting:
            self._process.join()
            return self._process.exitcode


def _enter(pipe: Connection, target: Target) -> None:
    # Through the pipe: as arguments, they would block `start` until the child had read them.
    try:
        arguments = pipe.recv()
    except EOFError:  # its parent has gone already
        return
    target(pipe, *arguments)


def open_transport(target: Target, node: str, ray_address: str | None) -> Transport:
    if not node:
        return LocalTransport(target)
    from server.ipc.ray_transport import RayTransport

    return RayTransport(target, node, ray_address)
