"""latentd against its peers on the processor. It rewrites the tables and plot of docs/speed.md."""

import argparse
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import peers, reports, serving
from benchmarks.races import Entrant, race
from devices import host


def _made(function: str, *arguments: object) -> Any:
    with peers.apart() as call:
        return call(function, *arguments)


class _Sections:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args

    def ours(self, name: str, *flags: str, **options: Any) -> Entrant:
        start = partial(peers.latentd, self.args.threads, "--device=cpu", *flags)
        return Entrant(name, start, **options)

    def sd_cpp(self, target: float, *flags: str) -> Entrant:
        draw = peers.sd_cpp(self.args.sd_cli, self.args.threads, *flags, *peers.SD_CPP_BEST_FLAGS)
        return Entrant("stable-diffusion.cpp", lambda: nullcontext(draw), target)

    def library(self, name: str, target: float, function: str, *arguments: object) -> Entrant:
        start = partial(peers.library, function, self.args.threads, *arguments)
        return Entrant(name, start, target, loads_a_file=False)

    def sd1(self) -> str:
        model = "--model", str(_made("weights.full_size_file", "sd1", self.args.work))
        entrants = [
            fast := self.ours("latentd, `fast`", *model, whole="fast"),
            ours := self.ours("latentd", *model, whole="exact"),
            self.ours("latentd, from measured steps", *model),
            eager := self.library("`diffusers`, eager", 2, "eager", "sd1", "cpu"),
            self.library("OpenVINO", 1.3, "openvino", self.args.work),
            small := self.ours("latentd, `--low-memory`", *model, "--low-memory"),
            sd_cpp := self.sd_cpp(3.5, *model),
        ]
        race(entrants, peers.Order(), 2, self.args.rounds)
        reports.plot(sorted(entrants[:2] + entrants[3:], key=lambda each: each.median))
        quicker, lead = ours.median / fast.median, sd_cpp.median / small.median
        share, least = max(ours.memory) / max(eager.memory), max(small.memory) / 1e9
        rows = [
            ("Memory, times `diffusers`'", f"{share:.2f}", reports.verdict("1", share <= 1)),
            ("`fast`: times as fast", f"{quicker:.2f}", reports.verdict("2", quicker >= 2)),
            ("`--low-memory`: GB", f"{least:.2f}", reports.verdict("1.8", least <= 1.8)),
            (
                "`--low-memory`: times as fast as stable-diffusion.cpp",
                f"{lead:.2f}",
                reports.verdict("2", lead >= 2),
            ),
        ]
        return (
            f"{reports.race_table(entrants)}\n\n{reports.table(('', 'Measured', 'Target'), rows)}"
        )

    def sdxl(self) -> str:
        model = "--model", str(_made("weights.full_size_file", "sdxl", self.args.work))
        entrants = [self.ours("latentd", *model), self.sd_cpp(2.5, *model)]
        # Its Karras schedule divides by zero at one step.
        race(entrants, peers.Order(scheduler="discrete"), 1, self.args.rounds)
        return reports.race_table(entrants)

    def flux(self, kind: str) -> str:
        files = _made("flux_weights.files", self.args.work, kind)
        parts = [word for flag, path in files.items() for word in (f"--{flag}", str(path))]
        # Its shift for FLUX is the logarithm of ours, and schnell has none.
        entrants = [self.ours("latentd", *parts), self.sd_cpp(1.5, *parts, "--flow-shift", "0")]
        order = peers.Order(width=256, height=256, steps=4, cfg_scale=1, scheduler="simple")
        race(entrants, order, 1, self.args.rounds)
        return reports.race_table(entrants)

    def serving(self) -> str:
        model = _made("weights.full_size_file", "sd1", self.args.work)
        return serving.measure(model, self.args.threads, self.args.rounds)


_SECTIONS = {
    "sd1": _Sections.sd1,
    "sdxl": _Sections.sdxl,
    "flux-q4_0": partial(_Sections.flux, kind="Q4_0"),
    "flux-q8_0": partial(_Sections.flux, kind="Q8_0"),
    "serving": _Sections.serving,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sd-cli", type=Path, default=shutil.which("sd-cli"))
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=list(_SECTIONS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    if not args.sd_cli and args.only != ["serving"]:
        parser.error("name stable-diffusion.cpp's sd-cli with --sd-cli")
    for section in args.only:
        with peers.apart() as call:  # drawing a table imports torch, which must not stay loaded
            call("speed.run", section, args)


def run(section: str, args: argparse.Namespace) -> None:
    measure: Any = _SECTIONS[section]
    reports.publish(section, measure(_Sections(args)))


if __name__ == "__main__":
    main()
