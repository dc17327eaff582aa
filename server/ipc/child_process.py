"""The front's end of one child process's pipe."""

import asyncio
import pickle
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from server.ipc.transport import Target, open_transport


class ChildProcess:
    """Threads do the blocking reads and writes, so a stalled child never stalls the event loop."""

    def __init__(
        self, target: Target, *arguments: object, node: str = "", ray_address: str | None = None
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._link = open_transport(target, node, ray_address)
        self.send(arguments)
        for loop in (self._read, self._write):
            threading.Thread(target=loop, daemon=True).start()

    @property
    def pid(self) -> int | None:
        return self._link.pid

    @property
    def failure(self) -> str | None:
        return self._link.failure

    def send(self, message: object) -> None:
        self._outbox.put(message)

    async def receive(self) -> Any:
        """The next whole message, or None once the child has gone."""
        return await self._inbox.get()

    async def end(self) -> int | None:
        """Kill the child if it still runs, and return its exit code."""
        self._outbox.put(None)
        self._link.kill()
        return await asyncio.to_thread(self._link.wait)

    def _read(self) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            try:
                with suppress(EOFError, OSError):  # OSError: it died in the middle of a message
                    while True:
                        message = pickle.loads(self._link.receive())
                        self._loop.call_soon_threadsafe(self._inbox.put_nowait, message)
            finally:
                self._loop.call_soon_threadsafe(self._inbox.put_nowait, None)

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._link.send(pickle.dumps(message))
