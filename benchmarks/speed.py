"""Time one full-size SD 1.5 picture in latentd and its peers: `python -m benchmarks.speed`."""

import argparse
import shutil
import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import peers, weights
from benchmarks.memory import children, watching
from benchmarks.reference import psnr
from devices import host
from devices.discovery import discover


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sd-cli", type=Path, default=shutil.which("sd-cli"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, help="default: 1 on a CPU, 5 on a GPU")
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    device, threads = discover().devices[0], args.threads
    rounds = args.rounds or (1 if device.name == "cpu" else 5)
    model = weights.full_size_file("sd1", args.work)
    starters = {
        "latentd, through HTTP": peers.latentd(
            threads, f"--model={model}", f"--device={device.name}"
        ),
        "diffusers, eager": peers.diffusers_eager(
            "sd1", threads, device.name.replace("rocm", "cuda")
        ),
    }
    with ExitStack() as stack:
        programs, processes = {}, {}
        for name, starter in starters.items():
            before = children()
            programs[name] = stack.enter_context(starter)
            programs[name](peers.Order(steps=2))  # a server's first picture pays for its set-up
            processes[name] = children() - before
        if args.sd_cli:
            flags = ("--model", str(model), *peers.SD_CPP_BEST_FLAGS)
            programs["stable-diffusion.cpp"] = peers.sd_cpp(args.sd_cli, threads, *flags)
        else:
            print("stable-diffusion.cpp is left out: name its sd-cli with --sd-cli")
        seconds: dict[str, list[float]] = {name: [] for name in programs}
        memory: dict[str, list[int]] = {name: [0] for name in programs}
        pictures = {}
        for turn in range(rounds):
            order = peers.Order(steps=args.steps, seed=turn)
            order = replace(order, prompt=f"{order.prompt}, take {turn}")
            for name, draw in programs.items():
                with watching(children() - processes.get(name, set()), memory[name]):
                    pictures[name], taken = draw(order)
                seconds[name].append(taken)
                print(f"round {turn + 1}: {name} took {taken:.2f} s", flush=True)

    ours = next(iter(programs))
    print(f"\nSD 1.5, 512x512, {args.steps} steps, median of {rounds}; {device.description}")
    print(f"{threads} threads, torch {torch.__version__}\n")
    print("| Program | Seconds | latentd is faster by | Peak RAM, GB | Same picture, dB |")
    print("|---|---|---|---|---|")
    for name in programs:
        taken = statistics.median(seconds[name])
        ratio = f"{taken / statistics.median(seconds[ours]):.2f}x" if name != ours else ""
        match = f"{psnr(pictures[name], pictures[ours]):.1f}" if name != ours else ""
        print(f"| {name} | {taken:.2f} | {ratio} | {max(memory[name]) / 1e9:.1f} | {match} |")


if __name__ == "__main__":
    main()
