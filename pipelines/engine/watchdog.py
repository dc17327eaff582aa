"""Tells a pass that hangs from one that is only slow, by what earlier passes took."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pipelines.engine.calls import ForwardCall

_SLACK = 10  # times what a pass is expected to take
_UNMEASURED = 30  # times the patience, for a stage's first pass at a size, which may compile


class Watchdog:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._row_seconds: dict[tuple[str, int], float] = {}  # by stage and size: the longest
        self._running: dict[str, tuple[str, float]] = {}  # by lane: the stage and its deadline
        self.moved = time.monotonic()

    def _allowed(self, stage: str, size: int, rows: int) -> float:
        if (known := self._row_seconds.get((stage, size))) is not None:
            return max(self._patience, _SLACK * known * rows)
        # Attention makes the time grow with the square of the size, at the worst.
        others = [(k[1], v) for k, v in list(self._row_seconds.items()) if k[0] == stage]
        guess = min((seconds * max(1, size / other) ** 2 for other, seconds in others), default=0)
        return max(_UNMEASURED * self._patience, _SLACK * guess * rows)

    @contextmanager
    def timing(self, calls: Sequence[ForwardCall]) -> Iterator[None]:
        stage, started = calls[0].stage, time.monotonic()
        key = stage.name, 2 ** max(call.size for call in calls).bit_length()
        self._running[stage.stream] = stage.name, started + self._allowed(*key, len(calls))
        try:
            yield
            seconds = (time.monotonic() - started) / len(calls)
            self._row_seconds[key] = max(seconds, self._row_seconds.get(key, 0))
        finally:
            self.moved = time.monotonic()
            del self._running[stage.stream]

    def overdue(self, has_jobs: bool) -> str | None:
        now, running = time.monotonic(), dict(self._running)
        for stream, (stage, deadline) in running.items():
            if now > deadline:
                return f"{stage} on {stream} has hung"
        stuck = has_jobs and not running and now > self.moved + _SLACK * self._patience
        return "its jobs have stopped moving" if stuck else None
