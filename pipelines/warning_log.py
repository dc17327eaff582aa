"""Collects what a request's user must be told: whatever was skipped, guessed or replaced.

Any code calls `warn`. The message reaches the reply of the request that is being resolved or run,
or, while a model is being identified, of every request to that model.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)

# A client's input can cause any number of warnings, and they quote it.
_MAX_WARNINGS = 50
_MAX_CHARACTERS = 500
_OVERFLOW = "further warnings were left out"

_collected: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


def warn(message: str) -> None:
    """Add a warning, unless it is there already. If nothing is collecting, log it."""
    if len(message) > _MAX_CHARACTERS:
        message = message[:_MAX_CHARACTERS] + "..."
    warnings = _collected.get()
    if warnings is None:
        log.warning("%a", message)
        return
    if len(warnings) >= _MAX_WARNINGS:
        message = _OVERFLOW
    if message not in warnings:
        warnings.append(message)


def collected_warnings() -> tuple[str, ...]:
    """Return the warnings that the current collector holds so far."""
    return tuple(_collected.get() or ())


@contextmanager
def collect_warnings(into: list[str] | None = None) -> Iterator[list[str]]:
    """Collect the warnings of the code inside, also from its `asyncio.to_thread` calls."""
    warnings = [] if into is None else into
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)
