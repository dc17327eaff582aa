"""Jobs through nginx to two replicas that are killed and rolled: `python -m benchmarks.faults`."""

import argparse
import io
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
from PIL import Image

from benchmarks.reference import psnr
from benchmarks.replicas import Replica
from benchmarks.services import nginx, redis_server

_SAME = 45  # dB


def _fields(seed: int) -> dict[str, Any]:
    prompt = ("a red circle", "a blue square", "a green triangle <lora:hollow>")[seed % 3]
    return {"prompt": prompt, "width": 64, "height": 64, "steps": 2 + seed % 2, "seed": seed}


class Clients:
    def __init__(self, http: httpx.Client) -> None:
        self._http, self.retries = http, Counter[str]()
        self.results: dict[int, tuple[str, httpx.Response]] = {}  # by seed: the job, and its file

    def _patiently(self, method: str, path: str, **options: Any) -> httpx.Response:
        while True:
            cause = "connection"
            with suppress(httpx.TransportError):
                reply = self._http.request(method, path, **options)
                if (cause := str(reply.status_code)) not in ("429", "502", "503"):
                    return reply
            self.retries[cause] += 1
            time.sleep(0.5)

    def draw(self, seed: int) -> None:
        once = {"Idempotency-Key": str(seed)}
        job = (
            self._patiently("POST", "/jobs", json=_fields(seed), headers=once)
            .raise_for_status()
            .json()["id"]
        )
        self.results[seed] = job, self._patiently("GET", f"/jobs/{job}/images/0?wait=1")


def _hurt(first: Replica, second: Replica, clients: Clients, jobs: int) -> None:
    def after(share: float, what: str) -> None:
        while len(clients.results) < share * jobs:
            time.sleep(0.05)
        print(f"{what}, with {len(clients.results)} done", flush=True)

    after(0.1, "Killing the first replica's worker")
    first.kill_worker()
    after(0.25, "Killing the second's")
    second.kill_worker()
    after(0.4, "Killing the first replica")
    first.stop(gently=False)
    first.start()
    first.wait_for()
    after(0.65, "Rolling the second")
    second.stop(gently=True)
    second.start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = "--threads=1", f"--redis-url={stack.enter_context(redis_server())}"
        replicas = Replica(folder, *flags), Replica(folder, *flags)
        for each in replicas:
            stack.callback(each.stop, gently=False)
            each.wait_for()
        url = stack.enter_context(nginx(*(each.port for each in replicas)))
        http = stack.enter_context(httpx.Client(base_url=url, timeout=300, trust_env=False))
        clients, started = Clients(http), time.perf_counter()
        with ThreadPoolExecutor(args.clients) as threads:
            drawn = threads.map(clients.draw, range(args.jobs))
            _hurt(*replicas, clients, args.jobs)
            list(drawn)
        seconds = time.perf_counter() - started
        entries = [entry for each in replicas for entry in each.log()]
        endings = Counter(entry["job"] for entry in entries if "state" in entry)
        stored = sum(
            len(http.get(f"/jobs?limit=1000&offset={n}").json()["jobs"])
            for n in range(0, 2 * args.jobs, 1000)
        )
        replicas[1].stop(gently=False)
        same = 0
        for seed, (_, file) in clients.results.items():
            alone = http.post("/txt2img", json=_fields(seed), headers={"Accept": "image/png"})
            if file.is_success:
                same += (
                    psnr(*(Image.open(io.BytesIO(each.content)) for each in (file, alone))) >= _SAME
                )
    twice = sum(count > 1 for count in endings.values())
    print(
        f"\n{len(clients.results)} jobs were answered 202 in {seconds:.0f} s, and {stored} stored."
    )
    print(f"Taken over: {sum('taken_over' in entry for entry in entries)}. Ended twice: {twice}.")
    print(f"With the picture that their seed gives alone: {same}. Retries: {dict(clients.retries)}")
    sys.exit(bool(twice) or not same == stored == args.jobs)


if __name__ == "__main__":
    main()
