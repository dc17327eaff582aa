"""Which waiting jobs start where, and which workers change their model. Pure functions."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class WorkerLoad:
    ready: bool
    jobs: int
    reserved: bool = False  # it runs a job that must be alone
    model: Hashable = None  # that it holds or loads; None when it has none
    loading: bool = False
    since: float = 0.0  # when it became ready


@dataclass(frozen=True)
class WaitingTask:
    model: Hashable
    workers: Collection[int]  # those that can load it
    since: float = 0.0
    alone: bool = False
    any_model: bool = False  # it only needs `model` if no worker has one


@dataclass(frozen=True)
class Decision:
    """Both map a place in the queue to a worker."""

    starts: dict[int, int] = field(default_factory=dict)
    swaps: dict[int, int] = field(default_factory=dict)


def pick_worker(loads: Sequence[WorkerLoad], max_batch: int, *, alone: bool) -> int | None:
    """The least busy worker with room, and the best device among equals."""
    room = 1 if alone else max_batch
    free = [
        i for i, load in enumerate(loads) if load.ready and not load.reserved and load.jobs < room
    ]
    return min(free, key=lambda i: loads[i].jobs, default=None)


def decide(
    queue: Sequence[WaitingTask],
    loads: Sequence[WorkerLoad],
    max_batch: int,
    now: float,
    turn: float,
) -> Decision:
    """Jobs go in order, to workers that hold their model.

    A job whose model nobody holds claims a worker. That worker goes on taking its own model's
    later jobs for a `turn`, so that mixed traffic does not swap at every job, and then drains.
    """
    loads, decision = list(loads), Decision()
    wanted = {job.model for job in queue}
    claims: dict[int, int] = {}  # by worker: the place of the job that it will swap for
    closed: set[int] = set()
    blocked = Counter[Hashable]()
    for place, job in enumerate(queue):
        working = (i for i, load in enumerate(loads) if load.ready or load.loading)
        holders = [i for i in working if job.any_model or loads[i].model == job.model]
        offered = [i for i in holders if i not in closed]
        if (
            pick := pick_worker([loads[i] for i in offered], max_batch, alone=job.alone)
        ) is not None:
            load = loads[worker := offered[pick]]
            loads[worker] = WorkerLoad(True, load.jobs + 1, job.alone, load.model, since=load.since)
            decision.starts[place] = worker
            continue
        closed.update(holders)
        coming = [i for i in holders if loads[i].loading]
        coming += [i for i, claimant in claims.items() if queue[claimant].model == job.model]
        blocked[job.model] += 1
        if blocked[job.model] <= max_batch * len(coming):
            continue
        others = [i for i in job.workers if i not in holders and i not in claims]
        if holders or coming:  # more room is welcome, but not at another model's cost
            others = [i for i in others if not loads[i].jobs and loads[i].model not in wanted]
        elif free := [i for i in others if i not in closed]:
            others = free
        if others:
            worker = min(others, key=lambda i: _reluctance(loads[i], wanted))
            claims[worker] = place
            if now > max(job.since, loads[worker].since) + turn:
                closed.add(worker)
    for worker, place in claims.items():
        if not loads[worker].jobs and not loads[worker].loading:
            decision.swaps[place] = worker
    return decision


def _reluctance(load: WorkerLoad, wanted: Collection[Hashable]) -> tuple[object, ...]:
    return load.loading, load.jobs, load.model in wanted, load.model is not None, load.since
