"""What every family's denoiser has in common, and the UNet."""

from typing import Any, ClassVar

import diffusers
from torch import Tensor, nn

from pipelines.catalog.parts import Config


class Denoiser(nn.Module):
    """`forward` takes `latent`, `timestep` (0 to 1000), `context` and its family's other inputs.

    Where texts of different lengths share a pass, `context_mask` marks their real tokens.
    """

    LIBRARY_CLASS: ClassVar[str]
    STACKS: ClassVar[tuple[str, ...]] = ("transformer_blocks",)  # its blocks, in running order
    EXACT_INPUTS: ClassVar[tuple[str, ...]] = ("timestep", "sizes")
    RECORDABLE: ClassVar[bool] = False  # a pass never touches the host, so a graph can hold it

    @classmethod
    def build(cls, config: Config) -> Any:
        return getattr(diffusers, cls.LIBRARY_CLASS).from_config(config)

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def blocks(self) -> list[nn.Module]:
        stacks = (getattr(self.network, name) for name in self.STACKS)
        return [b for s in stacks for b in (s if isinstance(s, nn.ModuleList) else [s]) if b]


class UNet(Denoiser):
    LIBRARY_CLASS = "UNet2DConditionModel"
    STACKS = ("down_blocks", "mid_block", "up_blocks")
    RECORDABLE = True

    def forward(
        self,
        latent: Tensor,
        timestep: Tensor,
        context: Tensor,
        context_mask: Tensor | None = None,
        pooled: Tensor | None = None,
        sizes: Tensor | None = None,
        guidance: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        output: tuple[Tensor, ...] = self.network(
            latent,
            timestep,
            context,
            encoder_attention_mask=context_mask,
            added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes},
            timestep_cond=guidance,
            return_dict=False,
        )
        return output
