"""What every family's denoiser has in common, and the UNet."""

from typing import Any, ClassVar

import diffusers
from torch import Tensor, nn

from devices.placement import BlockStack
from pipelines.engine.calls import InputSpec
from pipelines.models.fusion import find_regions
from pipelines.specs.model import Config


class Denoiser(nn.Module):
    """`forward` takes `latent`, `timestep` (0 to 1000), `context` and its family's other inputs.

    Where texts of different lengths share a pass, `context_mask` marks their real tokens.
    """

    LIBRARY_CLASS: ClassVar[str]
    STACKS: ClassVar[tuple[str, ...]] = ("transformer_blocks",)  # its blocks, in running order
    INPUTS: ClassVar[InputSpec] = InputSpec(padded={"context": "context_mask"}, cost=("latent",))
    EXACT_INPUTS: ClassVar[tuple[str, ...]] = ("timestep", "sizes")
    UNBATCHED: ClassVar[tuple[str, ...]] = ()  # layers that see a pass's rows run together
    CAPTURABLE: ClassVar[bool] = False  # a pass never touches the host, so a graph can hold it
    REGIONS: ClassVar[tuple[str, ...]] = ()  # the classes of its blocks that are compiled

    @classmethod
    def build(cls, config: Config) -> Any:
        return getattr(diffusers, cls.LIBRARY_CLASS).from_config(config)

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.steered = False  # in this pass, residuals are added between its blocks

    def residuals(self, places: tuple[tuple[int, ...], ...], given: dict[str, Tensor]) -> list[Any]:
        """What ControlNets add at each place, out of the inputs `residual_0` and so on."""
        self.steered = bool(places)
        sums: dict[int, Tensor] = {}
        for index, where in enumerate(places):
            residual = given[f"residual_{index}"]
            sums |= {at: sums[at] + residual if at in sums else residual for at in where}
        return [sums.get(at, 0) for at in range(max(sums, default=-1) + 1)]

    def blocks(self) -> list[nn.Module]:
        stacks = (getattr(self.network, name) for name in self.STACKS)
        return [b for s in stacks for b in (s if isinstance(s, nn.ModuleList) else [s]) if b]

    def block_stack(self) -> BlockStack:
        return BlockStack(self.network, self.blocks(), lambda: self.steered)

    def regions(self) -> list[nn.Module]:
        return find_regions(self, self.REGIONS)


class UNet(Denoiser):
    LIBRARY_CLASS = "UNet2DConditionModel"
    STACKS = ("down_blocks", "mid_block", "up_blocks")
    CAPTURABLE = True
    REGIONS = ("FusedResnetBlock", "ResnetBlock2D", "BasicTransformerBlock", "CompilableGroupNorm")

    def forward(
        self,
        latent: Tensor,
        timestep: Tensor,
        context: Tensor,
        context_mask: Tensor | None = None,
        pooled: Tensor | None = None,
        sizes: Tensor | None = None,
        guidance: Tensor | None = None,
        residual_to: tuple[tuple[int, ...], ...] = (),
        **given: Tensor,
    ) -> tuple[Tensor, ...]:
        *down, middle = self.residuals(residual_to, given) or [None]
        output: tuple[Tensor, ...] = self.network(
            latent,
            timestep,
            context,
            encoder_attention_mask=context_mask,
            added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes},
            timestep_cond=guidance,
            down_block_additional_residuals=down or None,
            mid_block_additional_residual=middle,
            return_dict=False,
        )
        return output
