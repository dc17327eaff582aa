"""The pool's decisions, with the worker processes played by the test."""

import asyncio
from functools import wraps
from types import SimpleNamespace

import pytest

from server.metrics import Metrics
from server.pool import messages, supervisor
from server.pool.jobs import JobError
from server.pool.pool import Pool
from server.pool.scheduling import Load, pick_worker
from server.settings import StartupError


class Puppet:
    """Finishes every task at once, except "slow" and "poison"."""

    greeting = messages.Ready("epsilon")

    def __init__(self, target, assignment):
        self.reports, self.tasks = asyncio.Queue(), []
        self.receive = self.reports.get
        self.reports.put_nowait(self.greeting)

    def send(self, order):
        if isinstance(order, messages.Start):
            self.tasks.append(order.task)
            if "poison" in self.tasks:
                self.reports.put_nowait(None)
            elif order.task != "slow":
                self.reports.put_nowait(messages.Finished(order.job, list(self.tasks), {}))

    async def end(self):
        return -9


def on_a_pool(test):
    @wraps(test)
    def run(monkeypatch):
        monkeypatch.setattr(supervisor, "Child", Puppet)
        monkeypatch.setattr(supervisor, "_LONGEST_BACKOFF", 0)
        asyncio.run(asyncio.wait_for(test(monkeypatch), 20))

    return run


async def started():
    pool = Pool(4, 8, Metrics())
    await pool.start([SimpleNamespace(plan=SimpleNamespace(index=0, problem=None))])
    return pool


@pytest.mark.parametrize(
    ("loads", "alone", "expected"),
    [
        ([Load(True, 0), Load(True, 0)], False, 0),
        ([Load(True, 1), Load(True, 0)], False, 1),
        ([Load(False, 0), Load(True, 1)], False, 1),
        ([Load(True, 2)], False, None),
        ([Load(True, 1, reserved=True)], False, None),
        ([Load(True, 1)], True, None),
        ([Load(True, 1), Load(True, 0)], True, 1),
    ],
)
def test_pick_worker(loads, alone, expected):
    assert pick_worker(loads, 2, alone=alone) == expected


@on_a_pool
async def test_a_job_that_kills_its_worker_fails_and_its_batch_mates_finish(monkeypatch):
    pool = await started()
    poison, mate = pool.submit(["poison", "fine"])
    with pytest.raises(JobError, match="died 4 times"):
        await poison
    assert (await mate).picture == ["fine"]


@on_a_pool
async def test_a_job_cancelled_while_its_worker_dies_is_not_run_again(monkeypatch):
    pool = await started()
    [slow] = pool.submit(["slow"])
    pool.workers[0].child.reports.put_nowait(None)
    slow.cancel()
    await asyncio.sleep(0.01)
    assert (await pool.submit(["fine"])[0]).picture == ["fine"]


@on_a_pool
async def test_a_spawn_that_fails_is_tried_again(monkeypatch):
    failures = [OSError("too many open files")] * 2

    def spawn(*arguments):
        if failures:
            raise failures.pop()
        return Puppet(*arguments)

    monkeypatch.setattr(supervisor, "Child", spawn)
    assert (await started()).workers[0].restarts == 2


@on_a_pool
async def test_a_worker_that_always_dies_while_loading_stops_start_up(monkeypatch):
    monkeypatch.setattr(Puppet, "greeting", None)
    with pytest.raises(StartupError, match="signal 9 while loading"):
        await started()


@on_a_pool
async def test_jobs_fail_while_no_worker_can_restart_and_run_once_one_can(monkeypatch):
    pool = await started()
    [slow] = pool.submit(["slow"])
    with monkeypatch.context() as patch:
        patch.setattr(Puppet, "greeting", messages.CannotLoad("the file has gone"))
        pool.workers[0].child.reports.put_nowait(None)
        with pytest.raises(JobError, match="the file has gone"):
            await slow
        with pytest.raises(JobError, match="the file has gone"):
            pool.submit(["fine"])
    while not pool.ready_workers:
        await asyncio.sleep(0)
    assert (await pool.submit(["fine"])[0]).picture == ["fine"]
