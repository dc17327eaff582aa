"""Times latentd and `diffusers` on a GPU, with no network: `python -m benchmarks.gpu`."""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import flux_weights, peers, reports, weights
from benchmarks.peers import Generate, Request
from devices import host

_CLIENTS = 16
_THROUGHPUT_TARGET = 3.5
# By family: the request, and how many times as fast as diffusers latentd should be.
_CASES = {
    "sd1": (Request(), 2),
    "sdxl": (Request(width=1024, height=1024, steps=30), 1.7),
    "flux": (Request(width=1024, height=1024, steps=28, cfg_scale=1, scheduler="simple"), 1.6),
}


class _Measurement(NamedTuple):
    label: str
    our_seconds: float
    their_seconds: float
    target_speedup: float


def _prepare_model(
    family: str, args: argparse.Namespace
) -> tuple[list[str], AbstractContextManager[Generate]]:
    """Return latentd's flags for a family's random weights, and diffusers' pipeline for it."""
    threads = host.thread_quota()
    torch_device = args.device.replace("rocm", "cuda")
    if family != "flux":
        flags = [f"--model={weights.full_size_file(family, args.work)}"]
        return flags, peers.library("eager", threads, family, torch_device)
    files = flux_weights.files(args.work, "F16")
    files["tokenizer"] = flux_weights.write_tokenizer(args.work)
    flags = [f"--{flag}={path}" for flag, path in files.items()] + ["--precision=bf16"]
    return flags, peers.library("eager_flux", threads, files["tokenizer"], torch_device)


def _measure(family: str, args: argparse.Namespace) -> Iterator[_Measurement]:
    """Yield the times for one image and, for SD 1.5, for many clients at once."""
    request, target = _CASES[family]
    if args.brief:
        request = replace(request, width=64, height=64, steps=2)
    size = f"{request.width}x{request.height}"
    max_batch = _CLIENTS if family == "sd1" else 1
    flags, diffusers = _prepare_model(family, args)
    flags += [f"--device={args.device}", f"--warmup-sizes={size}", f"--max-batch={max_batch}"]

    with diffusers as theirs, peers.latentd(host.thread_quota(), *flags) as ours:
        our_times = []
        their_times = []
        for number in range(1 + args.rounds):
            our_times.append(ours(request.variation(number)).seconds)
            their_times.append(theirs(request.variation(number)).seconds)
        # The first round is a warm-up.
        our_seconds = statistics.median(our_times[1:])
        their_seconds = statistics.median(their_times[1:])
        label = f"{family}, {size}, {request.steps} steps"
        yield _Measurement(label, our_seconds, their_seconds, target)

        if max_batch > 1:
            yield _Measurement(
                label=f"{_CLIENTS} clients",
                our_seconds=_concurrent_seconds(ours, request, args.rounds),
                their_seconds=_CLIENTS * their_seconds,  # diffusers serves them one after another
                target_speedup=_THROUGHPUT_TARGET,
            )


def _concurrent_seconds(generate: Generate, request: Request, rounds: int) -> float:
    seconds = []
    for number in range(rounds):
        requests = [request.variation(number * _CLIENTS + client) for client in range(_CLIENTS)]
        seconds.append(peers.time_concurrently(generate, requests))
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--only", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="tiny images, to try the benchmark")
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    print(reports.table(("Images", "latentd, s", "`diffusers`, s", "Times as fast", "Target")))
    for family in args.only:
        for label, our_seconds, their_seconds, target in _measure(family, args):
            speedup = their_seconds / our_seconds
            cells = [label, f"{our_seconds:.3f}", f"{their_seconds:.3f}", f"{speedup:.2f}"]
            cells.append(reports.verdict(f"{target:g}", speedup >= target))
            print(reports.table_row(cells), flush=True)


if __name__ == "__main__":
    main()
