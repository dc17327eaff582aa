"""The second half of `benchmarks.faults`: one server on SQLite, with one fault after another.

Each fault gets jobs of its own, and raises `RuntimeError` if it did not happen or did not pass.
"""

import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil

from benchmarks import faulty_backend
from benchmarks.fault_jobs import is_correct, request_for
from benchmarks.replicas import Replica
from pipelines.checkpoints import demo

_JOBS = 11  # for each fault
_KILLS = 5
_SHORTAGES = 3
_MAX_QUEUE = 4
_PATIENCE_SECONDS = 120
_OTHER_MODEL = "copy"


def _require(condition: object, claim: str) -> None:
    if not condition:
        raise RuntimeError(f"it is not true that {claim}")


def _wait_until(condition: Callable[[], object], claim: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        _require(time.monotonic() < deadline, claim)
        time.sleep(0.05)


class _Run:
    """A server whose device is `faulty_backend`'s, and the jobs that it has accepted."""

    def __init__(self, folder: Path, server: Replica, http: httpx.Client) -> None:
        self.folder = folder
        self.server = server
        self.http = http
        self.jobs: list[str] = []  # each one's URL, by seed

    def submit(self, count: int = _JOBS, **fields: str) -> None:
        for _ in range(count):
            reply = self.http.post("/jobs", json=request_for(len(self.jobs)) | fields)
            self.jobs.append(reply.raise_for_status().headers["Location"])

    def unfinished(self) -> int:
        jobs = self.http.get("/jobs?limit=1000").json()["jobs"]
        return sum(job["state"] in ("queued", "running") for job in jobs)

    def finish_one(self) -> None:
        before = self.unfinished()
        _wait_until(lambda: self.unfinished() < before, "another job ends")

    def restart(self, *flags: str) -> None:
        self.server.kill()
        self.server.start(*flags)
        self.server.wait_for()

    def worker_pid(self) -> int:
        return int(self.http.get("/devices").json()["workers"][0]["pid"])

    def logged(self, text: str) -> int:
        return sum(text in entry["message"] for entry in self.server.log_entries())


def _passing_shortages(run: _Run) -> None:
    """Running out of memory three times"""
    (run.folder / "slow").touch()  # so that the jobs meet in batches
    run.submit()
    for index in range(_SHORTAGES):
        (run.folder / f"out-of-memory-{index}").touch()
    (run.folder / "slow").unlink()
    for _ in range(3):  # enough passes for all the shortages, and for batches to grow after them
        _wait_until(lambda: not run.unfinished(), "the jobs end")
        run.submit()
    _wait_until(lambda: not run.unfinished(), "the jobs end")
    passes = [line.split() for line in (run.folder / "passes").read_text().splitlines()]
    failures = [index for index, (outcome, _) in enumerate(passes) if outcome == "failed"]
    _require(len(failures) == _SHORTAGES, "memory ran out three times")
    failed_rows, *later_rows = (int(rows) for _, rows in passes[failures[-1] :])
    _require(max(later_rows) >= failed_rows, "batches grew back")


def _shape_error(run: _Run) -> None:
    """Causing a shape error inside another request's pass"""
    worker = run.worker_pid()
    (run.folder / "misshapen").touch()
    run.submit()
    reply = run.http.post("/txt2img", json=request_for(0) | {"width": 128})
    _require(reply.status_code == 500, "the misshapen request failed")
    _require(run.worker_pid() == worker, "the worker lived")
    (run.folder / "misshapen").unlink()


def _full_store(run: _Run) -> None:
    """Letting the SQLite file take no more data for two seconds"""
    run.submit()
    front = psutil.Process(run.server.process.pid)
    limits = front.rlimit(psutil.RLIMIT_FSIZE)
    front.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
    refused = run.http.post("/jobs", json=request_for(0))
    time.sleep(2)
    front.rlimit(psutil.RLIMIT_FSIZE, limits)
    _require(refused.status_code == 429, "the full store refused a job")


def _deleted_store(run: _Run) -> None:
    """Deleting the SQLite file and killing the server"""
    run.submit(_JOBS // 2)
    (run.folder / f"jobs-{run.server.port}.sqlite3").unlink()
    run.submit(_JOBS - _JOBS // 2)
    run.restart("--max-batch=1")


def _repeated_kills(run: _Run) -> None:
    """Killing the server five times while jobs are queued"""
    (run.folder / "slow").touch()
    run.submit()
    for _ in range(_KILLS):
        run.finish_one()  # a job that is running at all five kills is rightly blamed for them
        _require(run.unfinished() > 1, "jobs were queued at each kill")
        run.restart("--max-batch=1")
    (run.folder / "slow").unlink()


def _takeover_with_full_queue(run: _Run) -> None:
    """Taking jobs over while the queue is full and answers 429"""
    (run.folder / "slow").touch()
    run.submit()
    run.restart("--max-batch=1", f"--max-queue={_MAX_QUEUE}")
    before = run.unfinished()
    _wait_until(
        lambda: run.http.post("/txt2img", json=request_for(0)).status_code == 429,
        "the queue filled up",
    )
    _require(before > 2 * _MAX_QUEUE, "there were more jobs to take over than fit in the queue")
    _wait_until(lambda: not run.unfinished(), "the jobs end")
    (run.folder / "slow").unlink()
    run.restart()


def _takeover_during_a_copy(run: _Run) -> None:
    """Taking jobs over while their model's file is half copied"""
    weights = next((run.folder / "models" / _OTHER_MODEL).glob("unet/*.safetensors"))
    content = weights.read_bytes()
    run.submit(model=_OTHER_MODEL)
    run.server.kill()
    weights.write_bytes(content[: len(content) // 2])
    run.restart()
    _wait_until(lambda: run.logged("still being written") >= _JOBS, "the takeovers met the copy")
    weights.write_bytes(content)


_FAULTS = (
    _passing_shortages,
    _shape_error,
    _full_store,
    _deleted_store,
    _repeated_kills,
    _takeover_with_full_queue,
    _takeover_during_a_copy,
)


def survives_faults(folder: Path) -> bool:
    """Run every fault, and say whether each job ended once, with the right image."""
    shutil.copytree(demo.FOLDER, folder / "models" / _OTHER_MODEL)
    flags = ["--threads=1", "--lease-seconds=3", f"--models-dir={folder / 'models'}"]
    flags += [f"--model={demo.FOLDER}", f"--lora-dir={demo.FOLDER / 'loras'}"]
    with ExitStack() as stack:
        environment = faulty_backend.install(folder)
        server = Replica(folder, *flags, device="faulty:0", environment=environment)
        stack.callback(server.kill)
        server.wait_for()
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=300, trust_env=False))
        run = _Run(folder, server, http)
        for fault in _FAULTS:
            print(f"{fault.__doc__}, with {len(run.jobs)} done", flush=True)
            fault(run)
            _wait_until(lambda: not run.unfinished(), "the jobs end")
        replies = [http.get(f"{job}/images/0") for job in run.jobs]
        correct = sum(is_correct(http, seed, reply) for seed, reply in enumerate(replies))
    log = server.log_entries()
    endings = Counter(entry["job"] for entry in log if "state" in entry)
    ended_twice = sum(count > 1 for count in endings.values())
    taken_over = sum("taken_over" in entry for entry in log)
    print(f"\n{len(run.jobs)} jobs. Takeovers: {taken_over}. Ended twice: {ended_twice}.")
    print(f"With the image that their seed gives alone: {correct}.")
    return correct == len(run.jobs) and not ended_twice
