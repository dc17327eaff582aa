"""Times SD 1.5 on other devices and on the CPU: `python -m benchmarks.portable DEVICE...`."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks import peers, reports, weights
from benchmarks.memory import sample_peaks
from benchmarks.reference import psnr
from devices import host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+", help="such as opencl:0")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cold", action="store_true", help="time the first image, with no warm-up")
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    model = weights.full_size_file("sd1", args.work)
    request = peers.Request(width=args.size, height=args.size, steps=args.steps)
    print(reports.table(("Device", "Seconds", "Time ratio", "Peak RAM, GB", "PSNR, dB")))
    on_cpu = None
    for device in ("cpu", *args.devices):
        memory_samples = [0]
        with peers.latentd(args.threads, f"--model={model}", f"--device={device}") as generate:
            if device == "cpu" or not args.cold:
                generate(replace(request, steps=1))  # compiles the kernels
            with sample_peaks(memory_samples):
                result = generate(request)
        if on_cpu is None:
            on_cpu = result
        cells = [
            device,
            f"{result.seconds:.1f}",
            f"{result.seconds / on_cpu.seconds:.1f}",
            f"{max(memory_samples) / 1e9:.1f}",
            f"{psnr(result.image, on_cpu.image):.1f}",
        ]
        print(reports.table_row(cells), flush=True)


if __name__ == "__main__":
    main()
