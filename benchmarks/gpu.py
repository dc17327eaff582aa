"""latentd against `diffusers` on a card, with no network: `python -m benchmarks.gpu`."""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import flux_weights, peers, reports, weights
from benchmarks.races import fresh
from benchmarks.serving import crowd_seconds
from devices import host

_CLIENTS, _CROWD_AIM = 16, 3.5
_CASES = {
    "sd1": (peers.Order(), 2),
    "sdxl": (peers.Order(width=1024, height=1024, steps=30), 1.7),
    "flux": (peers.Order(width=1024, height=1024, steps=28, cfg_scale=1, scheduler="simple"), 1.6),
}


def _rows(name: str, args: argparse.Namespace) -> Iterator[tuple[str, float, float, float]]:
    """What was drawn, our seconds, theirs, and the ratio that is aimed at."""
    (order, aim), threads = _CASES[name], host.thread_quota()
    if args.brief:
        order = replace(order, width=64, height=64, steps=2)
    in_torch = args.device.replace("rocm", "cuda")
    if name == "flux":
        files = flux_weights.files(args.work, "F16")
        files["tokenizer"] = flux_weights.write_tokenizer(args.work)
        flags = [f"--{flag}={path}" for flag, path in files.items()] + ["--precision=bf16"]
        eager = peers.library("eager_flux", threads, files["tokenizer"], in_torch)
    else:
        flags = [f"--model={weights.full_size_file(name, args.work)}"]
        eager = peers.library("eager", threads, name, in_torch)
    flags += [f"--device={args.device}", f"--warmup-sizes={order.width}x{order.height}"]
    flags += [f"--max-batch={_CLIENTS if name == 'sd1' else 1}"]
    with eager as theirs, peers.latentd(threads, *flags) as ours:
        turns = [fresh(order, turn) for turn in range(1 + args.rounds)]
        pairs = [(ours(each).seconds, theirs(each).seconds) for each in turns][1:]
        mine, other = map(statistics.median, zip(*pairs, strict=True))
        yield f"{name}, {order.width}x{order.height}, {order.steps} steps", mine, other, aim
        if name == "sd1":
            crowds = [
                crowd_seconds(ours, order, _CLIENTS, _CLIENTS * t) for t in range(args.rounds)
            ]
            yield f"{_CLIENTS} clients", statistics.median(crowds), _CLIENTS * other, _CROWD_AIM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--only", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="tiny pictures, to try the benchmark")
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    print(reports.table(("Pictures", "latentd, s", "`diffusers`, s", "Times as fast", "Aim"), []))
    for name in args.only:
        for what, ours, theirs, aim in _rows(name, args):
            verdict = reports.verdict(f"{aim:g}", theirs / ours >= aim)
            cells = f"{ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} | {verdict}"
            print(f"| {what} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
