"""Which worker takes the job at the head of the queue."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    ready: bool
    jobs: int
    reserved: bool = False  # it runs a job that must be alone


def pick_worker(loads: Sequence[Load], max_batch: int, *, alone: bool) -> int | None:
    """The least busy worker with room, and the best device among equals."""
    room = 1 if alone else max_batch
    free = [
        i for i, load in enumerate(loads) if load.ready and not load.reserved and load.jobs < room
    ]
    return min(free, key=lambda i: loads[i].jobs, default=None)
