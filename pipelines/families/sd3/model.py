"""SD3 and 3.5: both CLIPs' states side by side, T5's after them, and both pooled vectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipelines.engine.calls import InputSpec, Work
from pipelines.families.base import Inputs
from pipelines.families.plain import size_inputs
from pipelines.families.registry import FAMILIES
from pipelines.models.denoisers import Denoiser
from pipelines.specs.model import Config
from pipelines.text.encoder import TextEncoder

__all__ = ["DENOISER", "condition", "size_inputs"]


class Sd3(Denoiser):
    LIBRARY_CLASS = "SD3Transformer2DModel"
    INPUTS = InputSpec(cost=("latent",))
    CAPTURABLE = True
    REGIONS = ("JointTransformerBlock",)

    @classmethod
    def build(cls, config: Config) -> Any:
        """The table of positions comes from the file, and computing it first takes gigabytes."""
        network, side = (
            super().build(config | {"pos_embed_max_size": 1}),
            config["pos_embed_max_size"],
        )
        network.register_to_config(pos_embed_max_size=side)
        network.pos_embed.pos_embed_max_size = side
        network.pos_embed.pos_embed = torch.empty(1, side**2, network.inner_dim, device="meta")
        return network

    def forward(
        self,
        latent: Tensor,
        timestep: Tensor,
        context: Tensor,
        pooled: Tensor,
        skip_layers: tuple[int, ...] | None = None,
    ) -> tuple[Tensor, ...]:
        missing = self.network.config.joint_attention_dim - context.shape[2]
        context = functional.pad(context, (0, missing))
        return (self.network(latent, context, pooled, timestep, skip_layers=skip_layers).sample,)


DENOISER = Sd3


def condition(
    encoders: Sequence[TextEncoder], prompt: str, clip_skip: int, negative: bool
) -> Work[Inputs]:
    clips = []
    for encoder in encoders[:2]:
        clips.append((yield from encoder.encode(prompt, clip_skip)))
    states = torch.cat([each.states for each in clips], dim=2)
    # It was trained with T5's states often zeroed, so that it can do without.
    words = torch.zeros(1, FAMILIES["sd3"].encoders[2].padded_to, states.shape[2])
    if len(encoders) > 2:
        words = (yield from encoders[2].encode(prompt)).states
    states = functional.pad(states, (0, words.shape[2] - states.shape[2]))
    pooled = [each.pooled for each in clips if each.pooled is not None]
    return {"context": torch.cat([states, words], dim=1), "pooled": torch.cat(pooled, dim=1)}
