"""Tells of a job's steps as they end, with a glimpse of the picture when one is due."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pipelines.calls import Call, Stage, Work
from pipelines.catalog.compression import compress
from pipelines.catalog.tasks import Output, Picture, Progress
from pipelines.pictures import to_picture

Report = Callable[[Progress], None]

_GLIMPSE = Output("jpeg", 80)


@dataclass
class Watcher:
    report: Report | None = None
    decoder: Stage | None = None
    every: int = 0  # steps between glimpses
    _told: tuple[int, int] = (0, 0)

    def stepped(self, step: int, steps: int, denoised: Tensor) -> Work[None]:
        """Samplers that ask twice in a step are told of once."""
        if self.report is None or (step, steps) == self._told:
            return
        self._told, preview = (step, steps), None
        if self.decoder and self.every and step % self.every == 0 and step < steps:
            [(pixels,)] = yield [Call(self.decoder, {"tile": denoised})]
            yield []
            picture = to_picture(pixels.nan_to_num() / 2 + 0.5)
            preview = Picture(compress(picture, _GLIMPSE), *picture.size)
        self.report(Progress(step, steps, preview))
