"""Stable Video Diffusion. It reads no prompt, so `pipelines.filming` conditions it."""

from torch import Tensor

from pipelines.engine.calls import InputSpec
from pipelines.models.denoisers import Denoiser


class VideoUNet(Denoiser):
    LIBRARY_CLASS = "UNetSpatioTemporalConditionModel"
    INPUTS = InputSpec(cost=("latent",))
    STACKS = ("down_blocks", "mid_block", "up_blocks")

    def forward(
        self, latent: Tensor, timestep: Tensor, context: Tensor, sizes: Tensor
    ) -> tuple[Tensor, ...]:
        """The latent is [rows, frames, channels, height, width]."""
        return (self.network(latent, timestep, context, sizes).sample,)


DENOISER = VideoUNet
