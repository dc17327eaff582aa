"""What a job's previews cost: `python -m benchmarks.previews`."""

import argparse
import statistics
from dataclasses import asdict
from pathlib import Path

import httpx

from benchmarks import peers, weights
from devices import host


def _watch(http: httpx.Client, order: peers.Order, previews: object) -> tuple[float, int]:
    """The job's seconds, and how many previews a listener got."""
    job = http.post("/jobs", json=asdict(order) | {"previews": previews}).headers["Location"]
    count = http.get(f"{job}/events").text.count("event: preview")
    return http.get(job).json()["result"]["timings"]["total"], count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", action="store_true", help="whose quick steps are the worst case")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    flags = [] if args.demo else [f"--model={weights.full_size_file('sd1', args.work)}"]
    order = peers.Order(width=args.size, height=args.size)
    with (
        peers.latentd_url(host.thread_quota(), *flags) as url,
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        _watch(http, peers.Order(width=args.size, height=args.size, steps=2), "auto")
        pairs = [(_watch(http, order, 0), _watch(http, order, "auto")) for _ in range(args.rounds)]
    ratio = statistics.median(watched[0] / plain[0] for plain, watched in pairs)
    count = statistics.median(watched[1] for _, watched in pairs)
    print(
        f"{count:g} previews in {order.steps} steps cost {ratio - 1:.1%} (median of {args.rounds})"
    )


if __name__ == "__main__":
    main()
