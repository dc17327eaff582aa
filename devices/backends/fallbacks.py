"""Counts the operations that a device left to the host."""

import re
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch

_COUNTS = defaultdict[str, Counter[str]](Counter)
_OPERATOR = re.compile(r"aten::[\w.]*\w")


def count(backend: str, operation: str) -> None:
    _COUNTS[backend][operation] += 1


def counted() -> dict[str, dict[str, int]]:
    """By back end and operation, in this process."""
    return {backend: dict(counts) for backend, counts in dict(_COUNTS).items()}


def count_warnings(backend: str, pattern: str) -> None:
    """torch's back ends tell of a fallback by a warning, and by default only of the first."""
    show = warnings.showwarning

    def hear(message: Warning | str, *where: Any, **more: Any) -> None:
        text = str(message)
        if not re.search(pattern, text):
            return show(message, *where, **more)
        named = _OPERATOR.search(text)
        return count(backend, named[0] if named else text.partition(" (Triggered")[0][:160])

    torch.set_warn_always(True)
    warnings.filterwarnings("always", f"(?s).*{pattern}")
    warnings.showwarning = hear
