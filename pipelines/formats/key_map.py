"""The small language in which namings are written."""

import re
from dataclasses import dataclass

Rules = dict[str, str]

_MARK = re.compile(r"\[(?:(\d):(\d)/(\d)|(swapped)|(transposed))\]")


@dataclass(frozen=True, order=True)
class TensorSource:
    """Where a parameter lies in a file. A rule marks these as `[1:2/3]` or `[swapped]`."""

    name: str
    rows: tuple[int, int, int] = (0, 1, 1)  # from, to, of how many equal runs
    swapped: bool = False  # its two halves are in the other order
    transposed: bool = False

    @classmethod
    def parse(cls, marked: str) -> "TensorSource":
        if not (mark := _MARK.search(marked)):
            return cls(marked)
        rows = (int(mark[1]), int(mark[2]), int(mark[3])) if mark[1] else cls.rows
        return cls(_MARK.sub("", marked), rows, bool(mark[4]), bool(mark[5]))


def rename_segments(name: str, rules: Rules) -> str:
    """Replace whole dotted segments, rule after rule."""
    dotted = f".{name}."
    for ours, theirs in rules.items():
        dotted = dotted.replace(f".{ours}.", f".{theirs}.")
    return dotted[1:-1]


def fused(pattern: str, theirs: str, runs: int = 3, letters: str = "qkv") -> Rules:
    """Query, key and value, stacked in one tensor."""
    return {pattern.format(x): f"{theirs}[{i}:{i + 1}/{runs}]" for i, x in enumerate(letters)}
