"""Compare full-size pictures with stable-diffusion.cpp's: `python -m benchmarks.parity`."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import peers, weights
from benchmarks.reference import psnr
from devices import host

ENOUGH_DB = 45
_BASE = peers.Order(width=64, height=64, steps=6, cfg_scale=3, scheduler="discrete", rng="cuda")
_SAMPLERS = {  # each with its nearest relative, from which the comparison must tell it apart
    "euler_a": "euler",
    "heun": "dpm2",
    "dpm2": "heun",
    "dpm++2s_a": "euler_a",
    "dpm++2m": "dpm++2mv2",
    "dpm++2mv2": "dpm++2m",
    "lcm": "euler_a",
}
_SCHEDULERS = "karras exponential ays gits sgm_uniform simple smoothstep kl_optimal lcm"

Case = tuple[dict[str, Any], dict[str, Any]]  # changes to the base order, and a near miss
_EULER: Case = ({}, {"sampler": "euler_a"})
# Random weights show most samplers and schedules better under v-prediction.
CASES: dict[tuple[str, str], list[Case]] = {
    ("sd1", "epsilon"): [
        ({"width": 256, "height": 256, "steps": 3}, {"cfg_scale": 4}),  # large enough for Winograd
        ({"rng": "cpu"}, {"rng": "cuda"}),
        ({"prompt": "a (lighthouse:3) on a [cliff] at (dusk:0.1)"}, {"prompt": _BASE.prompt}),
        ({"prompt": "a tall lighthouse " * 30}, {"prompt": "a tall lighthouse " * 25}),
        ({"sampler": "ipndm"}, {"sampler": "ipndm_v"}),
        ({"sampler": "ipndm_v"}, {"sampler": "ipndm"}),
    ],
    ("sd1", "v"): [
        _EULER,
        *(({"sampler": name}, {"sampler": relative}) for name, relative in _SAMPLERS.items()),
        ({"sampler": "ddim", "scheduler": "simple", "eta": 0.5}, {"eta": 0.4}),
        ({"sampler": "tcd", "scheduler": "lcm", "eta": 0.3}, {"eta": 0.2}),
        *(({"scheduler": name}, {"scheduler": "discrete"}) for name in _SCHEDULERS.split()),
    ],
    ("sd2", "v"): [_EULER],
    ("sdxl", "epsilon"): [_EULER],
    ("sdxl", "v"): [({"scheduler": "ays"}, {"scheduler": "discrete"})],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sd-cli", type=Path, required=True)
    parser.add_argument("--family", choices=weights.FULL_SIZE, action="append")
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    args = parser.parse_args()
    threads, failures = args.threads, 0
    print("| Model | Case | dB | One word changed | One setting changed |\n|---|---|---|---|---|")
    for (family, prediction), cases in CASES.items():
        if args.family and family not in args.family:
            continue
        model = weights.full_size_file(family, args.work)
        flag = prediction.replace("epsilon", "eps")
        theirs = peers.sd_cpp(args.sd_cli, threads, "--model", str(model), "--prediction", flag)
        expected = [theirs(replace(_BASE, **changes))[0] for changes, _ in cases]
        flags = (f"--model={model}", "--device=cpu", f"--prediction={prediction}")
        with peers.latentd(threads, *flags) as ours:
            for (changes, near_miss), picture in zip(cases, expected, strict=True):
                order = replace(_BASE, **changes)
                reworded = replace(order, prompt=order.prompt.replace("lighthouse", "windmill"))
                orders = (order, reworded, replace(order, **near_miss))
                same, *controls = scores = [psnr(ours(each)[0], picture) for each in orders]
                failures += not max(controls) < ENOUGH_DB <= same
                name = " ".join(map(str, changes.values()))[:40] or _BASE.sampler
                figures = " | ".join(f"{score:.1f}" for score in scores)
                print(f"| {family}, {prediction} | {name} | {figures} |", flush=True)
    if failures:
        sys.exit(f"{failures} cases differ, or do not notice a change")


if __name__ == "__main__":
    main()
