"""Programs draw the same pictures in turn, each alone on the machine, round after round."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace

from PIL import Image

from benchmarks import memory
from benchmarks.peers import Draw, Order


@dataclass
class Entrant:
    name: str
    start: Callable[[], AbstractContextManager[Draw]]
    target: float | None = None  # how many times as long as latentd it should take
    whole: str | None = None  # the preset in which it draws a whole picture, instead of a few steps
    loads_a_file: bool = True  # the others make their weights, which says nothing of their memory
    seconds: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)
    picture: Image.Image | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def fresh(order: Order, turn: int) -> Order:
    return replace(order, prompt=f"{order.prompt}, take {turn}", seed=turn)


def _run(entrant: Entrant, order: Order, measured: int) -> None:
    order_drawn = (
        replace(order, preset=entrant.whole) if entrant.whole else replace(order, steps=measured)
    )
    others = memory.children()
    with ExitStack() as stack:
        if entrant.loads_a_file:
            stack.enter_context(memory.watching(others, entrant.memory))
        draw = stack.enter_context(entrant.start())
        if not entrant.loads_a_file:
            stack.enter_context(memory.watching(others, entrant.memory))
        drawn = draw(order_drawn)
    entrant.seconds.append(drawn.seconds + (order.steps - order_drawn.steps) * drawn.step_seconds)
    entrant.picture = None if entrant.whole else drawn.picture


def race(entrants: Sequence[Entrant], order: Order, measured: int, rounds: int) -> None:
    """A time for the order's steps is made up from `measured` of them, and the rest of that run."""
    for turn in range(rounds):
        for entrant in entrants:
            _run(entrant, fresh(order, turn), measured)
            figures = f"{entrant.seconds[-1]:.1f} s, {max(entrant.memory) / 1e9:.2f} GB"
            print(f"Round {turn + 1}: {entrant.name}: {figures}", flush=True)
