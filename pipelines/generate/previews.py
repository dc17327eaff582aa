"""Tells of a job's steps as they end, with a glimpse of the picture when one is due."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from pipelines.engine.calls import ForwardCall, Stage, Work
from pipelines.media.image_files import encode_image
from pipelines.media.images import to_image
from pipelines.tasks import WHEN_CHEAP, EncodedImage, OutputOptions, Progress

ProgressCallback = Callable[[Progress], None]
Encode = Callable[[Tensor], Work[Tensor]]
PreviewDecoder = Callable[[Tensor], Work[Tensor]]  # a latent, as pixels from 0 to 1

_FILE = OutputOptions("jpeg", 80)
_BUDGET = 0.02  # of a job's time, for previews that come when they are cheap
_COLOUR_MAPS = WeakKeyDictionary[Stage, Tensor]()  # by the VAE's encoder


def decoded(decoder: Stage, latent: Tensor) -> Work[Tensor]:
    [(pixels,)] = yield [ForwardCall(decoder, {"tile": latent})]
    return pixels / 2 + 0.5


def _cells(latent: Tensor) -> Tensor:
    return functional.pad(latent[0].flatten(1).T, (0, 1), value=1)


def projected(encoder: Stage, encode: Encode, latent: Tensor) -> Work[Tensor]:
    """A pixel for each cell, by a linear map. It is fitted once, to how the VAE encodes colours."""
    if encoder not in _COLOUR_MAPS:
        colours = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0)).round()
        chart = functional.interpolate(colours, 96, mode="bilinear")
        cells = _cells((yield from encode(chart))).nan_to_num()
        _COLOUR_MAPS[encoder] = (
            cells.pinverse(1e-4) @ _cells(functional.avg_pool2d(chart, 8))[:, :3]
        )
    return (_cells(latent) @ _COLOUR_MAPS[encoder]).T.reshape(1, 3, *latent.shape[2:])


@dataclass
class ProgressReporter:
    report: ProgressCallback | None = None
    glimpse: PreviewDecoder | None = None
    every: int = 0  # steps between glimpses
    earlier: int = 0  # steps of the passes before this one,
    later: int = 0  # and after it
    _told: tuple[int, int] = (0, 0)
    _started: float = field(default_factory=time.perf_counter)
    _costs: list[float] = field(default_factory=list)

    def _due(self, step: int) -> bool:
        if self.every != WHEN_CHEAP:
            return self.every > 0 and step % self.every == 0
        wanted = sum(self._costs) + min(self._costs, default=0)
        return wanted <= _BUDGET * (time.perf_counter() - self._started)

    def stepped(self, step: int, steps: int, denoised: Tensor) -> Work[None]:
        """Samplers that ask twice in a step are told of once."""
        step, steps = self.earlier + step, self.earlier + steps + self.later
        if self.report is None or (step, steps) == self._told:
            return
        self._told, preview = (step, steps), None
        if self.glimpse and step < steps and self._due(step):
            began = time.perf_counter()
            pixels = yield from self.glimpse(denoised)
            if pixels.shape[2:] != denoised.shape[2:]:  # too large to compress on a device's thread
                yield []
            picture = to_image(pixels.nan_to_num())
            preview = EncodedImage(encode_image(picture, _FILE), *picture.size)
            self._costs.append(time.perf_counter() - began)
        self.report(Progress(step, steps, preview))
