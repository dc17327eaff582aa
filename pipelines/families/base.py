"""What every family's model code provides."""

from collections.abc import Sequence
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from pipelines.engine.calls import Work
from pipelines.families.registry import FAMILIES
from pipelines.models.denoisers import Denoiser
from pipelines.text.encoder import TextEncoder

Inputs = dict[str, Tensor]


class FamilyModel(Protocol):
    DENOISER: type[Denoiser]

    def condition(
        self, encoders: Sequence[TextEncoder], prompt: str, clip_skip: int, negative: bool
    ) -> Work[Inputs]:
        """The denoiser's inputs that come from a prompt."""

    def size_inputs(self, width: int, height: int, negative: bool) -> Inputs:
        """Those that come from the picture's size."""


def family_model(family: str) -> FamilyModel:
    return cast(FamilyModel, import_module(FAMILIES[family].model_module))
