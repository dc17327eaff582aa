"""Measures what automatic previews cost: `python -m benchmarks.previews`."""

import argparse
import statistics
from dataclasses import asdict, replace
from pathlib import Path

import httpx

from benchmarks import peers, weights
from devices import host


def _run_job(http: httpx.Client, request: peers.Request, previews: int | str) -> tuple[float, int]:
    """Return a job's seconds, and how many previews its event stream had."""
    job = http.post("/jobs", json=asdict(request) | {"previews": previews}).headers["Location"]
    count = http.get(f"{job}/events").text.count("event: preview")
    return http.get(job).json()["result"]["timings"]["total"], count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", action="store_true", help="use the demo, which is the worst case")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    flags = [] if args.demo else [f"--model={weights.full_size_file('sd1', args.work)}"]
    request = peers.Request(width=args.size, height=args.size)
    ratios = []
    counts = []
    with (
        peers.latentd_url(host.thread_quota(), *flags) as url,
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        _run_job(http, replace(request, steps=2), previews="auto")  # a warm-up
        for _ in range(args.rounds):
            seconds_without, _ = _run_job(http, request, previews=0)
            seconds_with, count = _run_job(http, request, previews="auto")
            ratios.append(seconds_with / seconds_without)
            counts.append(count)
    cost = statistics.median(ratios) - 1
    previews = f"{statistics.median(counts):g} previews in {request.steps} steps"
    print(f"{previews} cost {cost:.1%} (median of {args.rounds})")


if __name__ == "__main__":
    main()
