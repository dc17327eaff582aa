"""ControlNets. Each takes its denoiser's inputs and a `hint`, and returns residuals for it."""

from typing import Any, ClassVar, Literal

import diffusers
from torch import Tensor, nn

from pipelines.engine.calls import InputSpec
from pipelines.specs.component import Config

# The control image from 0 to 1, from -1 to 1, or encoded by the VAE.
HintFormat = Literal["pixels", "signed_pixels", "latent"]


class ControlNetModule(nn.Module):
    """The base of every kind of ControlNet. `loading/stages.py` explains the class attributes."""

    LIBRARY_CLASS: ClassVar[str]  # its name in diffusers
    INPUTS: ClassVar[InputSpec] = InputSpec(cost=("latent",))
    EXACT_INPUTS: ClassVar[tuple[str, ...]] = ("timestep", "sizes")

    @classmethod
    def build(cls, config: Config) -> Any:
        """Return the network that this class wraps."""
        return getattr(diffusers, cls.LIBRARY_CLASS).from_config(config)

    @staticmethod
    def hint_format(config: Config) -> HintFormat:
        """Return the form in which a network with this config takes its control image."""
        return "pixels"

    @staticmethod
    def residual_targets(config: Config, denoiser: Config, count: int) -> list[tuple[int, ...]]:
        """Return, for each of `count` residuals, the places in the denoiser that it is added at."""
        return [(index,) for index in range(count)]

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network


class UNetControlNet(ControlNetModule):
    """A copy of a UNet's encoder, with a residual for each skip connection and for the middle."""

    LIBRARY_CLASS = "ControlNetModel"

    def forward(
        self,
        latent: Tensor,
        timestep: Tensor,
        context: Tensor,
        hint: Tensor,
        pooled: Tensor | None = None,
        sizes: Tensor | None = None,
        guidance: Tensor | None = None,  # only a consistency model's own UNet reads it
    ) -> tuple[Tensor, ...]:
        added = {"text_embeds": pooled, "time_ids": sizes}
        down, middle = self.network(
            latent, timestep, context, hint, added_cond_kwargs=added, return_dict=False
        )
        return *down, middle
