"""Measures the memory of the programs that a benchmark starts."""

import itertools
import threading
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress

import psutil

_POLL_SECONDS = 0.05
_POLLS_BETWEEN_LISTINGS = 10


def children() -> set[psutil.Process]:
    """Return all of this process's descendants."""
    return set(psutil.Process().children(recursive=True))


@contextmanager
def sample_peaks(samples: list[int], ignored: Set[psutil.Process] = frozenset()) -> Iterator[None]:
    """Add the children's proportional set size (PSS), mapped files included, to `samples`.

    Reading the PSS stalls a large process, so it is read only when the RSS is at a new peak.
    """
    done = threading.Event()

    def watch() -> None:
        peak_rss = 0
        processes: set[psutil.Process] = set()
        for poll in itertools.count():
            if done.wait(_POLL_SECONDS):
                return
            if poll % _POLLS_BETWEEN_LISTINGS == 0:
                processes = children() - ignored
            with suppress(psutil.NoSuchProcess):
                rss = sum(process.memory_info().rss for process in processes)
                if rss > 1.002 * peak_rss:
                    peak_rss = rss
                    samples.append(sum(process.memory_full_info().pss for process in processes))

    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        done.set()
