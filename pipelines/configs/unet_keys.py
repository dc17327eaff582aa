"""The parameters of the UNets, their ControlNets and their VAEs, under their makers' names."""

import re

from pipelines.formats.key_map import rename_segments
from pipelines.specs.model import ComponentSpec

_UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_UNET_ENDS = {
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
_VAE = {
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
    "down_blocks": "down",
    "resnets": "block",
    "downsamplers.0": "downsample",
    "upsamplers.0": "upsample",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
}
_HINT = {
    "conv_in": "0",
    **{f"blocks.{i}": str(2 * i + 2) for i in range(6)},
    "conv_out": "14",
}
_SVD_UNET = {
    "temporal_res_block": "time_stack",
    "temporal_transformer_blocks": "time_stack",
    "time_pos_embed.linear_1": "time_pos_embed.0",
    "time_pos_embed.linear_2": "time_pos_embed.2",
}


def ldm_unet(name: str, part: ComponentSpec) -> str:
    if ".resnets." in name:
        name = rename_segments(name, _UNET_RESNET)
    found = re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)\.(.+)", name)
    if not found:
        return rename_segments(name, _UNET_ENDS)
    side, level, kind, layer, rest = found[1], int(found[2]), found[3], int(found[4]), found[5]
    period = part.config["layers_per_block"] + 1
    if kind == "downsamplers":
        return f"input_blocks.{(level + 1) * period}.0.{rename_segments(rest, {'conv': 'op'})}"
    if kind == "upsamplers":
        slot = 2 if "CrossAttn" in part.config["up_block_types"][level] else 1
        return f"output_blocks.{(level + 1) * period - 1}.{slot}.{rest}"
    block = level * period + layer
    where = f"input_blocks.{block + 1}" if side == "down" else f"output_blocks.{block}"
    return f"{where}.{int(kind == 'attentions')}.{rest}"


def ldm_vae(name: str, part: ComponentSpec) -> str:
    top = len(part.config["block_out_channels"]) - 1
    return rename_segments(name, _VAE | {f"up_blocks.{i}": f"up.{top - i}" for i in range(top + 1)})


def hint_layer(name: str) -> str:
    return f"input_hint_block.{rename_segments(name.partition('.')[2], _HINT)}"


def ldm_controlnet(name: str, part: ComponentSpec) -> str:
    if name.startswith("controlnet_cond_embedding."):
        return hint_layer(name)
    if found := re.fullmatch(r"controlnet_down_blocks\.(\d+)\.(.+)", name):
        return f"zero_convs.{found[1]}.0.{found[2]}"
    return ldm_unet(rename_segments(name, {"controlnet_mid_block": "middle_block_out.0"}), part)


def svd_unet(name: str, part: ComponentSpec) -> str:
    return ldm_unet(rename_segments(name, _SVD_UNET).replace("spatial_res_block.", ""), part)


def svd_vae(name: str, part: ComponentSpec) -> str:
    if ".temporal_res_block." in name:
        name = rename_segments(name, _UNET_RESNET | _SVD_UNET)
    name = re.sub(r"spatial_res_block\.|time_mixer\.", "", name)
    return ldm_vae(rename_segments(name, {"time_conv_out": "conv_out.time_mix_conv"}), part)
