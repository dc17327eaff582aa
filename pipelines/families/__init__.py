"""Each family's conditioning: a module named after it, with `condition` and `size_inputs`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from pipelines.calls import Work
from pipelines.text import Clip

Inputs = dict[str, Tensor]


class Conditioning(Protocol):
    def condition(
        self, encoders: Sequence[Clip], prompt: str, clip_skip: int, negative: bool
    ) -> Work[Inputs]:
        """The denoiser's inputs that come from a prompt."""

    def size_inputs(self, width: int, height: int, negative: bool) -> Inputs:
        """Those that come from the picture's size."""


def conditioning(family: str) -> Conditioning:
    return cast(Conditioning, import_module(f"{__name__}.{family}"))
