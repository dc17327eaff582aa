"""Compare full-size pictures with stable-diffusion.cpp's: `python -m benchmarks.parity`."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import peers, weights
from benchmarks.reference import psnr
from devices import host

ENOUGH_DB = 45
_BASE = peers.Order(width=64, height=64, steps=6, cfg_scale=3, scheduler="discrete", rng="cuda")
_SAMPLERS = "euler_a heun dpm2 dpm++2s_a dpm++2m dpm++2mv2 ipndm ipndm_v lcm"
_SCHEDULERS = "karras exponential ays gits sgm_uniform simple smoothstep kl_optimal lcm"

# Winograd convolution is not used below 128 pixels.
_LARGER = replace(_BASE, width=256, height=256, steps=3)
_EVERY_SETTING = {
    "256x256": _LARGER,
    "cpu noise": replace(_BASE, rng="cpu"),
    "weights": replace(_BASE, prompt="a (lighthouse:1.4) on a [cliff] at ((dusk))"),
    "two chunks": replace(_BASE, prompt="a tall lighthouse " * 30),
    **{name: replace(_BASE, sampler=name) for name in _SAMPLERS.split()},
    "ddim": replace(_BASE, sampler="ddim", scheduler="simple", eta=0.5),
    "tcd": replace(_BASE, sampler="tcd", scheduler="lcm", eta=0.3),
    **{f"{name} schedule": replace(_BASE, scheduler=name) for name in _SCHEDULERS.split()},
}
CASES = {
    "sd1": ("epsilon", {"euler": _BASE} | _EVERY_SETTING),
    "sd2": ("v", {"euler": _BASE}),
    "sdxl": ("epsilon", {"euler": _BASE, "ays schedule": replace(_BASE, scheduler="ays")}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sd-cli", type=Path, required=True)
    parser.add_argument("--family", choices=CASES, action="append")
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    args = parser.parse_args()
    threads, failures = args.threads, 0
    print("| Family | Case | dB | dB with one word changed |\n|---|---|---|---|")
    for family in args.family or CASES:
        prediction, cases = CASES[family]
        model = weights.full_size_file(family, args.work)
        flag = prediction.replace("epsilon", "eps")
        theirs = peers.sd_cpp(args.sd_cli, model, threads, "--prediction", flag)
        expected = {name: theirs(order)[0] for name, order in cases.items()}
        with peers.latentd(model, threads, "--device=cpu", f"--prediction={prediction}") as ours:
            for name, order in cases.items():
                changed = replace(order, prompt=order.prompt.replace("lighthouse", "windmill"))
                same, control = (psnr(ours(o)[0], expected[name]) for o in (order, changed))
                failures += not control < ENOUGH_DB <= same
                print(f"| {family} | {name} | {same:.1f} | {control:.1f} |", flush=True)
    if failures:
        sys.exit(f"{failures} cases differ, or do not notice the changed word")


if __name__ == "__main__":
    main()
