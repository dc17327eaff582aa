"""ControlNets. Each takes its denoiser's inputs and a `hint`, and returns residuals for it."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from pipelines.engine.calls import InputSpec
from pipelines.models.patches import ExactTime, flux_positions, to_patches
from pipelines.specs.model import Config


class UNetControl(nn.Module):
    INPUTS = InputSpec(cost=("latent",))
    EXACT_INPUTS = ("timestep", "sizes")

    @staticmethod
    def build(config: Config) -> Any:
        return diffusers.ControlNetModel.from_config(config)

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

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


class FluxControl(nn.Module):
    INPUTS = InputSpec(cost=("latent",))
    EXACT_INPUTS = ("timestep", "guidance")
    USUAL_GUIDANCE = 3.5  # for one that was trained on dev, beside schnell

    @staticmethod
    def build(config: Config) -> Any:
        return diffusers.FluxControlNetModel.from_config(config)

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        network.time_text_embed = ExactTime(network.time_text_embed)

    def forward(
        self,
        latent: Tensor,
        timestep: Tensor,
        context: Tensor,
        hint: Tensor,
        pooled: Tensor,
        guidance: Tensor | None = None,
        mode: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        network = self.network
        if not network.config.guidance_embeds:
            guidance = None
        elif guidance is None:
            guidance = torch.full_like(timestep, self.USUAL_GUIDANCE)
        exact = (timestep,) if guidance is None else (timestep, 1000 * guidance)
        network.time_text_embed.values = exact
        double, single = network(
            to_patches(latent),
            hint if network.input_hint_block else to_patches(hint),
            mode,
            encoder_hidden_states=context,
            pooled_projections=pooled,
            timestep=timestep / 1000,
            guidance=guidance,
            return_dict=False,
            **flux_positions(latent, context),
        )
        return *(double or ()), *(single or ())
