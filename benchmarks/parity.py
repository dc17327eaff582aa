"""Compares full-size models' images with stable-diffusion.cpp's: `python -m benchmarks.parity`."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import peers, reports, weights
from benchmarks.reference import psnr
from devices import host

_SAME_IMAGE_DB = 45
_BASE = peers.Request(width=64, height=64, steps=6, cfg_scale=3, scheduler="discrete", rng="cuda")
# Each sampler, and the most similar one, which the comparison must be able to tell from it.
_SAMPLERS = {
    "euler_a": "euler",
    "heun": "dpm2",
    "dpm2": "heun",
    "dpm++2s_a": "euler_a",
    "dpm++2m": "dpm++2mv2",
    "dpm++2mv2": "dpm++2m",
    "lcm": "euler_a",
}
_SCHEDULERS = "karras exponential ays gits sgm_uniform simple smoothstep kl_optimal lcm"

# Changes to the base request, and then a further small change that must break the match.
Case = tuple[dict[str, Any], dict[str, Any]]
_EULER: Case = ({}, {"sampler": "euler_a"})
# By family and prediction type. With random weights, v-prediction shows the differences between
# most samplers and schedules more clearly.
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
        *(({"sampler": name}, {"sampler": similar}) for name, similar in _SAMPLERS.items()),
        ({"sampler": "ddim", "scheduler": "simple", "eta": 0.5}, {"eta": 0.4}),
        ({"sampler": "tcd", "scheduler": "lcm", "eta": 0.3}, {"eta": 0.2}),
        *(({"scheduler": name}, {"scheduler": "discrete"}) for name in _SCHEDULERS.split()),
    ],
    ("sd2", "v"): [_EULER],
    ("sdxl", "epsilon"): [_EULER],
    ("sdxl", "v"): [({"scheduler": "ays"}, {"scheduler": "discrete"})],
}


def _compare(
    family: str, prediction: str, cases: list[Case], args: argparse.Namespace
) -> Iterator[tuple[str, list[float]]]:
    """Yield each case's label and its PSNRs: unchanged, with another word, and with its change."""
    model = str(weights.full_size_file(family, args.work))
    their_flags = ("--model", model, "--prediction", prediction.replace("epsilon", "eps"))
    theirs = peers.sd_cpp(args.sd_cli, args.threads, *their_flags)
    expected_images = [theirs(replace(_BASE, **changes)).image for changes, _ in cases]

    our_flags = (f"--model={model}", "--device=cpu", f"--prediction={prediction}")
    with peers.latentd(args.threads, *our_flags) as ours:
        for (changes, small_change), expected in zip(cases, expected_images, strict=True):
            request = replace(_BASE, **changes)
            reworded = replace(request, prompt=request.prompt.replace("lighthouse", "windmill"))
            requests = (request, reworded, replace(request, **small_change))
            label = " ".join(map(str, changes.values()))[:40] or _BASE.sampler
            yield label, [psnr(ours(each).image, expected) for each in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sd-cli", type=Path, required=True)
    parser.add_argument("--family", choices=weights.FULL_SIZE, action="append")
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    args = parser.parse_args()
    failures = 0
    print(reports.table(("Model", "Case", "PSNR, dB", "One word changed", "One setting changed")))
    for (family, prediction), cases in CASES.items():
        if args.family and family not in args.family:
            continue
        for label, scores in _compare(family, prediction, cases, args):
            unchanged, *changed = scores
            if unchanged < _SAME_IMAGE_DB or max(changed) >= _SAME_IMAGE_DB:
                failures += 1
            cells = [f"{family}, {prediction}", label, *(f"{score:.1f}" for score in scores)]
            print(reports.table_row(cells), flush=True)
    if failures:
        sys.exit(f"{failures} cases differ, or do not notice a change")


if __name__ == "__main__":
    main()
