"""Keeps what was made from the files used last, up to a total size."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from pipelines.tasks import NamedFile

T = TypeVar("T")


class FileCache(Generic[T]):
    """A running job keeps what it got, whatever is evicted meanwhile."""

    def __init__(
        self, make: Callable[[NamedFile], T], limit: int, size: Callable[[T], int] = lambda _: 1
    ) -> None:
        self._make, self._limit, self._size = make, limit, size
        self._kept = OrderedDict[NamedFile, T]()
        self._making, self._listing = threading.Lock(), threading.Lock()

    def _find(self, file: NamedFile) -> T | None:
        with self._listing:
            if file in self._kept:
                self._kept.move_to_end(file)
            return self._kept.get(file)

    def get(self, file: NamedFile) -> T:
        if (found := self._find(file)) is not None:  # without waiting for another file to load
            return found
        with self._making:
            made = self._find(file) or self._make(file)
            with self._listing:
                self._kept[file] = made
                while sum(map(self._size, self._kept.values())) > self._limit:
                    self._kept.popitem(last=False)
            return made
