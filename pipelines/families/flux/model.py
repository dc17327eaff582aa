"""FLUX.1: T5's states, CLIP's pooled vector, and for dev a guidance scale."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pipelines.engine.calls import InputSpec, Work
from pipelines.families.base import Inputs
from pipelines.families.plain import size_inputs
from pipelines.models.denoisers import Denoiser
from pipelines.models.patches import ExactTime, flux_positions, from_patches, to_patches
from pipelines.text.encoder import TextEncoder

__all__ = ["DENOISER", "condition", "size_inputs"]


class Flux(Denoiser):
    LIBRARY_CLASS = "FluxTransformer2DModel"
    STACKS = ("transformer_blocks", "single_transformer_blocks")
    EXACT_INPUTS = ("timestep", "guidance")
    INPUTS = InputSpec(cost=("latent",))
    CAPTURABLE = True
    REGIONS = ("FluxTransformerBlock", "FluxSingleTransformerBlock")

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        network.time_text_embed = ExactTime(network.time_text_embed)

    def forward(
        self,
        latent: Tensor,
        timestep: Tensor,
        context: Tensor,
        pooled: Tensor,
        guidance: Tensor | None = None,
        residual_to: tuple[tuple[int, ...], ...] = (),
        **given: Tensor,
    ) -> tuple[Tensor, ...]:
        exact = (timestep,) if guidance is None else (timestep, 1000 * guidance)
        self.network.time_text_embed.values = exact
        more: dict[str, Any] = flux_positions(latent, context)
        if added := self.residuals(residual_to, given):
            added += [0] * (len(self.blocks()) - len(added))
            double = len(self.network.transformer_blocks)
            more["controlnet_block_samples"] = added[:double]
            more["controlnet_single_block_samples"] = added[double:]
        output = self.network(
            to_patches(latent), context, pooled, timestep / 1000, guidance=guidance, **more
        )
        return (from_patches(output.sample, latent),)


DENOISER = Flux


def condition(
    encoders: Sequence[TextEncoder], prompt: str, clip_skip: int, negative: bool
) -> Work[Inputs]:
    pooled = (yield from encoders[0].encode(prompt)).pooled
    assert pooled is not None
    return {"context": (yield from encoders[1].encode(prompt)).states, "pooled": pooled}
