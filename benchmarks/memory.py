"""Watches the memory of the programs that a benchmark starts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


def children() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


@contextmanager
def watching(others: set[psutil.Process], samples: list[int]) -> Iterator[None]:
    """Samples the resident memory, mapped files included, of every child process but `others`."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(child.memory_info().rss for child in children() - others))

    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        done.set()
