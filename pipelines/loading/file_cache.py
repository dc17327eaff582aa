"""An LRU cache of what was loaded from files, such as LoRAs and ControlNets."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

from pipelines.tasks import NamedFile

T = TypeVar("T")


class FileCache(Generic[T]):
    """Keeps what `make` returned for the files used last, while their sizes fit in `limit`.

    A running task keeps what it got, whatever is evicted meanwhile.
    """

    def __init__(
        self, make: Callable[[NamedFile], T], limit: int, size: Callable[[T], int] = lambda _: 1
    ) -> None:
        self._make = make
        self._cache = LRUCache[NamedFile, T](limit, size)
        self._cache_lock = threading.Lock()
        self._load_lock = threading.Lock()  # one file loads at a time, to bound the memory

    def get(self, file: NamedFile) -> T:
        """Return the file's value. A cached one never waits for another file to load."""
        value = self._cached(file)
        if value is not None:
            return value
        with self._load_lock:
            value = self._cached(file)
            if value is None:
                value = self._make(file)
                self._store(file, value)
            return value

    def _cached(self, file: NamedFile) -> T | None:
        with self._cache_lock:
            return self._cache.get(file)

    def _store(self, file: NamedFile, value: T) -> None:
        if self._cache.getsizeof(value) <= self._cache.maxsize:
            with self._cache_lock:
                self._cache[file] = value
