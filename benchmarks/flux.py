"""Time FLUX.1 schnell in Q4_0 against stable-diffusion.cpp: `python -m benchmarks.flux`."""

import argparse
from pathlib import Path

import torch

from benchmarks import flux_weights, memory, peers
from benchmarks.reference import psnr
from devices import host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sd-cli", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    parts = [w for k, path in flux_weights.files(args.work).items() for w in (f"--{k}", str(path))]
    order = peers.Order(
        width=args.size, height=args.size, steps=args.steps, cfg_scale=1, scheduler="simple"
    )
    samples: list[int] = []
    with (
        memory.watching(set(), samples),
        peers.latentd(args.threads, *parts, "--device=cpu") as ours,
    ):
        picture, seconds = ours(order)
    rows = [f"| latentd, through HTTP | {seconds:.1f} | | {max(samples) / 1e9:.2f} | |"]
    print(rows[0], flush=True)
    # Its shift for FLUX is the logarithm of ours, and schnell has none.
    theirs = peers.sd_cpp(
        args.sd_cli, args.threads, *parts, *peers.SD_CPP_BEST_FLAGS, "--flow-shift", "0"
    )
    samples = []
    with memory.watching(memory.children(), samples):
        other, taken = theirs(order)
    rows.append(
        f"| stable-diffusion.cpp | {taken:.1f} | {taken / seconds:.2f}x "
        f"| {max(samples) / 1e9:.2f} | {psnr(picture, other):.1f} |"
    )
    print(f"\nFLUX.1 schnell, {args.size}x{args.size}, {args.steps} steps; {host.processor_name()}")
    print(f"{args.threads} threads, torch {torch.__version__}\n")
    print("| Program | Seconds | latentd is faster by | Peak RAM, GB | Same picture, dB |")
    print("|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
