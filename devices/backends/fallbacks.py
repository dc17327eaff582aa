"""Counts the operations that a device left to the host."""

import re
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch

_COUNTS = defaultdict[str, Counter[str]](Counter)
_OPERATOR = re.compile(r"aten::[\w.]*\w")


def count(backend: str, operation: str) -> None:
    """Record that the host ran an operation for a back end."""
    _COUNTS[backend][operation] += 1


def counted() -> dict[str, dict[str, int]]:
    """Return this process's counts, by back end and operation."""
    return {backend: dict(counts) for backend, counts in dict(_COUNTS).items()}


def count_warnings(backend: str, pattern: str) -> None:
    """Count each warning that matches `pattern` as a fallback, and do not show it."""
    show_warning = warnings.showwarning

    def count_or_show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        text = str(message)
        if not re.search(pattern, text):
            show_warning(message, *args, **kwargs)
        elif operator := _OPERATOR.search(text):
            count(backend, operator[0])
        else:
            count(backend, text.partition(" (Triggered")[0][:160])

    torch.set_warn_always(True)  # by default it warns only of the first
    warnings.filterwarnings("always", f"(?s).*{pattern}")
    warnings.showwarning = count_or_show
