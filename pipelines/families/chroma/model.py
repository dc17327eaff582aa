"""Chroma: a transformer that reads T5's states alone. Masked padding is simply left out."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pipelines.families.base import FamilyModel
from pipelines.families.flux.transformer import position_ids
from pipelines.models.denoisers import Denoiser
from pipelines.models.patches import Fp32TimeEmbedding, from_patches, to_patches
from pipelines.specs.model import Config


def _mask_keys_only(attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Unmask the queries, because some kernels answer a wholly masked query with NaN."""
    if (mask := kwargs["attention_mask"]) is not None:
        kwargs["attention_mask"] = mask[:, :, -1:]
    return args, kwargs


class Chroma(Denoiser):
    """FLUX.1's blocks, with one small network for all their modulation."""

    LIBRARY_CLASS = "ChromaTransformer2DModel"
    STACKS = ("transformer_blocks", "single_transformer_blocks")

    @classmethod
    def build(cls, config: Config) -> Any:
        # It warns of its own use of a deprecated import, which is nothing that a user can act on.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return super().build(config)

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        network.time_text_embed = Fp32TimeEmbedding(network.time_text_embed)
        for block in (*network.transformer_blocks, *network.single_transformer_blocks):
            block.attn.register_forward_pre_hook(_mask_keys_only, with_kwargs=True)

    def forward(
        self, latent: Tensor, timestep: Tensor, context: Tensor, context_mask: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        self.network.time_text_embed.values = (timestep,)
        patches = to_patches(latent)
        positions = position_ids(latent, context)
        mask = None
        if context_mask is not None:
            mask = functional.pad(context_mask, (0, patches.shape[1]), value=1).bool()
        output = self.network(patches, context, timestep / 1000, attention_mask=mask, **positions)
        return (from_patches(output.sample, latent),)


MODEL = FamilyModel(denoiser=Chroma)
