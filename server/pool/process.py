"""The front's end of one child process's pipe."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from server.children import SPAWN


class Child:
    """Threads do the blocking reads and writes, so a stalled child never stalls the event loop."""

    def __init__(self, target: Callable[..., None], *arguments: object) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._pipe, far_end = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_enter, args=(far_end, target), daemon=True)
        self._process.start()
        far_end.close()
        self.pid = self._process.pid
        # Through the pipe: as arguments, they would block `start` until the child had read them.
        self.send(arguments)
        for loop in (self._read, self._write):
            threading.Thread(target=loop, daemon=True).start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    async def receive(self) -> Any:
        """The next whole message, or None once the child has gone."""
        return await self._inbox.get()

    async def end(self) -> int | None:
        """Kill the child if it still runs, and return its exit code."""
        self._outbox.put(None)
        self._process.kill()
        await asyncio.to_thread(self._process.join)
        return self._process.exitcode

    def _read(self) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            try:
                with suppress(EOFError, OSError):  # OSError: it died in the middle of a message
                    while True:
                        self._loop.call_soon_threadsafe(self._inbox.put_nowait, self._pipe.recv())
            finally:
                self._loop.call_soon_threadsafe(self._inbox.put_nowait, None)

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._pipe.send(message)


def _enter(pipe: Any, target: Callable[..., None]) -> None:
    target(pipe, *pipe.recv())
