"""Writes measured tables and a plot into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.races import Entrant

DOCS = Path(__file__).parent.parent / "docs"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(row) for row in (head, ["---"] * len(head), *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def race_table(entrants: Sequence[Entrant]) -> str:
    from benchmarks.reference import psnr

    named, rows = {each.name: each for each in entrants}, []
    ours = next(each.picture for each in entrants if each.picture)
    for each in entrants:
        ratio, other = each.median / named["latentd"].median, each.picture not in (None, ours)
        rows.append(
            [
                each.name,
                f"{each.median:.0f}",
                f"{min(each.seconds):.0f} to {max(each.seconds):.0f}",
                f"{ratio:.2f}",
                verdict(f"{each.target:g}", ratio >= each.target) if each.target else "",
                f"{max(each.memory) / 1e9:.2f}",
                f"{psnr(each.picture, ours):.0f}" if each.picture and other else "",
            ]
        )
    head = "Program", "Seconds", "Range", "Time ratio", "Target", "Peak GB", "PSNR, dB"
    return table(head, rows)


def publish(section: str, text: str) -> None:
    print(f"\n{text}\n", flush=True)
    page, between = DOCS / "speed.md", rf"(?s)(<!-- {section} -->\n).*?(<!-- end -->)"
    written, found = re.subn(between, lambda m: f"{m[1]}{text}\n{m[2]}", page.read_text(), count=1)
    assert found, f"{page} has no place for {section}"
    page.write_text(written)


def plot(entrants: Sequence[Entrant]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3), layout="constrained")
    names = [each.name.replace("`", "") for each in entrants]
    colours = ["#2f6fde" if name.startswith("latentd") else "#9aa0a6" for name in names]
    panels = {
        "Seconds for a picture": ([each.median for each in entrants], "%.0f"),
        "Peak memory, GB": ([max(each.memory) / 1e9 for each in entrants], "%.1f"),
    }
    for axes, (title, (values, form)) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        axes.bar_label(axes.barh(names, values, color=colours), fmt=form, padding=3)
        axes.set(
            title=title, xticks=[], ylim=(len(names) - 0.5, -0.5), xlim=(0, 1.15 * max(values))
        )
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=100)
