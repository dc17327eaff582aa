"""Full-size SD 1.5 on other devices, against the CPU: `python -m benchmarks.portable DEVICE...`."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks import peers, weights
from benchmarks.memory import watching
from benchmarks.reference import psnr
from devices import host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+", help="such as opencl:0")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cold", action="store_true", help="time the first picture, and no other")
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    model = weights.full_size_file("sd1", args.work)
    order, first = peers.Order(width=args.size, height=args.size, steps=args.steps), None
    print("| Device | Seconds | Times the CPU's | Peak RAM, GB | Same picture, dB |")
    for device in ("cpu", *args.devices):
        memory = [0]
        with peers.latentd(args.threads, f"--model={model}", f"--device={device}") as draw:
            if device == "cpu" or not args.cold:
                draw(replace(order, steps=1))  # it compiles the kernels
            with watching(set(), memory):
                picture, seconds, _ = draw(order)
        first = first or (picture, seconds)
        ratio, match = seconds / first[1], psnr(picture, first[0])
        cells = f"{seconds:.1f} | {ratio:.1f} | {max(memory) / 1e9:.1f} | {match:.1f}"
        print(f"| {device} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
