"""Pure functions that decide which waiting tasks start where, and which workers swap models."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class WorkerLoad:
    """What the scheduler knows of a worker."""

    ready: bool
    tasks: int  # how many it is running
    reserved: bool = False  # it runs a task that must be alone
    model: Hashable = None  # the one that it holds or is loading
    loading: bool = False
    since: float = 0.0  # when it became ready


@dataclass(frozen=True)
class WaitingTask:
    """What the scheduler knows of a task in the queue."""

    model: Hashable
    workers: Collection[int]  # those that can load its model
    since: float = 0.0  # when it was queued
    alone: bool = False  # it needs a worker to itself
    any_model: bool = False  # it only needs `model` if no worker has one


@dataclass(frozen=True)
class Decision:
    """What to do now. Both fields map a task's position in the queue to a worker's index."""

    starts: dict[int, int] = field(default_factory=dict)  # the task starts on the worker
    swaps: dict[int, int] = field(default_factory=dict)  # the worker loads the task's model


def pick_worker(loads: Sequence[WorkerLoad], max_batch: int, *, alone: bool) -> int | None:
    """Return the least busy worker with room. The first of equals wins, as its device is best."""
    capacity = 1 if alone else max_batch
    with_room = [
        index
        for index, load in enumerate(loads)
        if load.ready and not load.reserved and load.tasks < capacity
    ]
    return min(with_room, key=lambda index: loads[index].tasks, default=None)


def decide(
    queue: Sequence[WaitingTask],
    loads: Sequence[WorkerLoad],
    max_batch: int,
    now: float,
    turn: float,
) -> Decision:
    """Assign tasks, in queue order, to the workers that hold their model.

    A task whose model no worker holds claims a worker. That worker goes on taking later tasks for
    its own model for `turn` seconds, so that mixed traffic does not swap at every task. Then it
    drains, and swaps once it is empty.
    """
    loads = list(loads)
    decision = Decision()
    wanted_models = {task.model for task in queue}
    claims: dict[int, int] = {}  # by worker: the position of the task that it will swap for
    closed: set[int] = set()  # workers that take no later task, as an earlier one waits for them
    blocked = Counter[Hashable]()  # by model: the tasks so far that cannot start
    for position, task in enumerate(queue):
        holders = [index for index, load in enumerate(loads) if _holds_model_for(task, load)]
        available = [index for index in holders if index not in closed]
        pick = pick_worker([loads[index] for index in available], max_batch, alone=task.alone)
        if pick is not None:
            worker = available[pick]
            load = loads[worker]
            loads[worker] = replace(load, tasks=load.tasks + 1, reserved=task.alone)
            decision.starts[position] = worker
            continue

        closed.update(holders)
        blocked[task.model] += 1
        coming = [index for index in holders if loads[index].loading]
        coming += [index for index, claim in claims.items() if queue[claim].model == task.model]
        if blocked[task.model] <= max_batch * len(coming):
            continue  # a worker that is loading this model, or will, has room for the task

        candidates = [i for i in task.workers if i not in holders and i not in claims]
        if holders or coming:  # more room is welcome, but not at another model's cost
            candidates = [
                i for i in candidates if not loads[i].tasks and loads[i].model not in wanted_models
            ]
        elif still_open := [i for i in candidates if i not in closed]:
            candidates = still_open
        if candidates:
            worker = min(candidates, key=lambda index: _swap_cost(loads[index], wanted_models))
            claims[worker] = position
            if now > max(task.since, loads[worker].since) + turn:
                closed.add(worker)

    for worker, position in claims.items():
        if not loads[worker].tasks and not loads[worker].loading:
            decision.swaps[position] = worker
    return decision


def _holds_model_for(task: WaitingTask, load: WorkerLoad) -> bool:
    return (load.ready or load.loading) and (task.any_model or load.model == task.model)


def _swap_cost(load: WorkerLoad, wanted_models: Collection[Hashable]) -> tuple[object, ...]:
    """Return a sort key under which the worker that loses least by a swap comes first."""
    return load.loading, load.tasks, load.model in wanted_models, load.model is not None, load.since
