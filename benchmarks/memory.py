"""Watches the memory of the programs that a benchmark starts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


def children() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


@contextmanager
def watching(others: set[psutil.Process], samples: list[int]) -> Iterator[None]:
    """Samples the proportional set size, mapped files included, of every child but `others`.

    Reading it stalls a large process, so that is done only when the resident size is at a new peak.
    """
    done = threading.Event()

    def watch() -> None:
        peak, processes, turn = 0, set[psutil.Process](), 0
        while not done.wait(0.05):
            processes, turn = processes if turn % 10 else children() - others, turn + 1
            with suppress(psutil.NoSuchProcess):
                if (resident := sum(each.memory_info().rss for each in processes)) > 1.002 * peak:
                    peak = resident
                    samples.append(sum(each.memory_full_info().pss for each in processes))

    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        done.set()
