"""The parameters of the UNet and its ControlNet, under latent diffusion's names."""

import re

from pipelines.formats.key_map import rename_segments
from pipelines.specs.component import ComponentSpec

RESNET_RULES = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_OUTER_RULES = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "time_embedding.cond_proj": "time_embed.0.cond_proj",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
}
_HINT_RULES = {
    "conv_in": "0",
    **{f"blocks.{index}": str(2 * index + 2) for index in range(6)},
    "conv_out": "14",
}
# diffusers' converter numbers a distilled UNet's blocks as if none had been removed.
_USUAL_BLOCKS_PER_LEVEL = 3
_USUAL_DOWNSAMPLER = "input_blocks.3.0.op.weight"
_IN_A_LEVEL = re.compile(
    r"(?P<side>down|up)_blocks\.(?P<level>\d+)\.(?P<kind>\w+)\.(?P<layer>\d+)\.(?P<rest>.+)"
)


def ldm_unet_keys(name: str, part: ComponentSpec) -> str:
    """Map a UNet's names. Latent diffusion numbers its blocks straight through the levels."""
    if ".resnets." in name:
        name = rename_segments(name, RESNET_RULES)
    match = _IN_A_LEVEL.fullmatch(name)
    if not match:
        return rename_segments(name, _OUTER_RULES)
    level = int(match["level"])
    rest = match["rest"]
    blocks_per_level = part.config["layers_per_block"] + 1
    if blocks_per_level < _USUAL_BLOCKS_PER_LEVEL and _USUAL_DOWNSAMPLER in part.header:
        blocks_per_level = _USUAL_BLOCKS_PER_LEVEL
    next_level = (level + 1) * blocks_per_level
    if match["kind"] == "downsamplers":
        return f"input_blocks.{next_level}.0.{rename_segments(rest, {'conv': 'op'})}"
    if match["kind"] == "upsamplers":
        position = 2 if "CrossAttn" in part.config["up_block_types"][level] else 1
        if f"output_blocks.{next_level - 1}.{3 - position}.conv.weight" in part.header:
            position = 3 - position  # the converter puts it where the full UNet has it
        return f"output_blocks.{next_level - 1}.{position}.{rest}"
    block = level * blocks_per_level + int(match["layer"])
    position = 1 if match["kind"] == "attentions" else 0
    if match["side"] == "down":
        return f"input_blocks.{block + 1}.{position}.{rest}"
    return f"output_blocks.{block}.{position}.{rest}"


def hint_layer(name: str) -> str:
    """Map a name in the small network that embeds a ControlNet's hint image."""
    return f"input_hint_block.{rename_segments(name.partition('.')[2], _HINT_RULES)}"


def ldm_controlnet_keys(name: str, part: ComponentSpec) -> str:
    """Map a ControlNet's names."""
    if name.startswith("controlnet_cond_embedding."):
        return hint_layer(name)
    if match := re.fullmatch(r"controlnet_down_blocks\.(\d+)\.(.+)", name):
        return f"zero_convs.{match[1]}.0.{match[2]}"
    renamed = rename_segments(name, {"controlnet_mid_block": "middle_block_out.0"})
    return ldm_unet_keys(renamed, part)
