"""The UNets of SD 1.x, SD 2.x and SDXL."""

from dataclasses import dataclass

from pipelines.errors import ModelError
from pipelines.families.registry import FAMILIES
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import FamilySpec
from pipelines.specs.model import ComponentSpec, Config, KeyMap

_HEAD_WIDTH = 64


@dataclass(frozen=True)
class _Landmarks:
    """The layers that tell a UNet's shape, under one naming."""

    key_map: KeyMap
    first: str
    last: str
    middle: str
    sizes: str
    guidance: str
    layers: int  # per level
    levels: list[tuple[str, str]]  # each one's first convolution at its width, and first attention


def _ldm(header: CheckpointIndex) -> _Landmarks:
    blocks = header.count("input_blocks.")
    downsamplers = [i for i in range(blocks) if header.has(f"input_blocks.{i}.0.op.")]
    firsts = [f"input_blocks.{i + 1}" for i in (0, *downsamplers)]
    return _Landmarks(
        "ldm_unet",
        "input_blocks.0.0",
        "out.2",
        "middle_block.1",
        "label_emb.0.0",
        "time_embed.0.cond_proj",
        (downsamplers[0] if downsamplers else blocks) - 1,
        [(f"{first}.0.out_layers.3", f"{first}.1") for first in firsts],
    )


def _diffusers(header: CheckpointIndex) -> _Landmarks:
    levels = [f"down_blocks.{i}" for i in range(max(1, header.count("down_blocks.")))]
    return _Landmarks(
        "same",
        "conv_in",
        "conv_out",
        "mid_block.attentions.0",
        "add_embedding.linear_1",
        "time_embedding.cond_proj",
        header.count("down_blocks.0.resnets."),
        [(f"{level}.resnets.0.conv2", f"{level}.attentions.0") for level in levels],
    )


def _family(sized: bool, deepest_attends: bool, text_width: int, linear: bool) -> FamilySpec:
    if sized:
        return FAMILIES["sdxl" if deepest_attends else "sdxl_refiner"]
    # Files disagree on whether a projection is linear, so that counts only for an unknown width.
    return FAMILIES[{768: "sd1", 1024: "sd2"}.get(text_width, "sd2" if linear else "sd1")]


def _checked(family: FamilySpec, part: ComponentSpec) -> tuple[FamilySpec, ComponentSpec]:
    if (inputs := part.config.get("in_channels", 4)) not in (4, 9):
        raise ModelError(
            f"{part.header.path}: its UNet takes {inputs} channels; "
            "4, or 9 for inpainting, are supported"
        )
    return family, part


def configured_unet(header: CheckpointIndex, config: Config) -> tuple[FamilySpec, ComponentSpec]:
    """With a folder's config, which also describes UNets that shapes alone would misread."""
    family = _family(
        config.get("addition_embed_type") == "text_time",
        "CrossAttn" in str(config.get("down_block_types", [""])[-1]),
        0,
        bool(config.get("use_linear_projection")),
    )
    return _checked(family, ComponentSpec(config, header, "same"))


def _landmarks(header: CheckpointIndex) -> _Landmarks:
    return _ldm(header) if header.has("input_blocks.") else _diffusers(header)


def encoder_config(header: CheckpointIndex) -> Config:
    """Of the way down and the middle, which a ControlNet has too."""
    marks = _landmarks(header)
    depths = [header.count(f"{attention}.transformer_blocks.") for _, attention in marks.levels]
    middle = f"{marks.middle}.transformer_blocks."
    config: Config = {
        "in_channels": header.side(f"{marks.first}.weight", 1),
        "block_out_channels": [header.side(f"{layer}.weight") for layer, _ in marks.levels],
        "layers_per_block": marks.layers,
        "down_block_types": ["CrossAttnDownBlock2D" if d else "DownBlock2D" for d in depths],
        # The middle block takes its depth from the last level.
        "transformer_layers_per_block": [d or 1 for d in depths[:-1]] + [header.count(middle)],
        "cross_attention_dim": header.side(f"{middle}0.attn2.to_k.weight", 1),
    }
    if header.has(marks.sizes):
        config |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": header.side(f"{marks.sizes}.weight", 1),
        }
    return config


def unet(header: CheckpointIndex) -> tuple[FamilySpec, ComponentSpec]:
    marks, config = _landmarks(header), encoder_config(header)
    downward, channels = config["down_block_types"], config["block_out_channels"]
    linear = len(header[f"{marks.middle}.proj_in.weight"].shape) == 2
    sized, deepest_attends = "addition_embed_type" in config, "CrossAttn" in downward[-1]
    family = _family(sized, deepest_attends, config["cross_attention_dim"], linear)
    config |= {
        "out_channels": header.side(f"{marks.last}.weight"),
        "up_block_types": [kind.replace("Down", "Up") for kind in downward[::-1]],
        # Despite its name, diffusers reads this as the number of heads.
        "attention_head_dim": [family.heads or max(1, c // _HEAD_WIDTH) for c in channels],
        "use_linear_projection": family.heads is None,
    }
    if header.has(marks.guidance):
        config["time_cond_proj_dim"] = header.side(f"{marks.guidance}.weight", 1)
    return _checked(family, ComponentSpec(config, header, marks.key_map))
