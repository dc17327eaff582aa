"""The name under which a file stores each of a network's parameters.

Mapping this way round lets an error name a missing tensor as the file would spell it.
"""

import re
from collections.abc import Callable

from pipelines.catalog.parts import Naming, Part
from pipelines.weights import dit_names, encoder_names
from pipelines.weights.rules import Origin, swap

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
_OLD_VAE = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_WAN_VAE = {
    "quant_conv": "conv1",
    "post_quant_conv": "conv2",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    "down_blocks": "downsamples",
    "conv_shortcut": "shortcut",
}
for _level in range(4):
    for _slot, _part in enumerate(("resnets.0", "resnets.1", "resnets.2", "upsamplers.0")):
        _WAN_VAE[f"up_blocks.{_level}.{_part}"] = f"upsamples.{4 * _level + _slot}"
_WAN_RESNET = {
    "norm1": "residual.0",
    "conv1": "residual.2",
    "norm2": "residual.3",
    "conv2": "residual.6",
}
_DENSE_BLOCKS = {f"rdb{i}": f"RDB{i}" for i in (1, 2, 3)}
_ESRGAN = {"body": "RRDB_trunk", "conv_body": "trunk_conv", "conv_hr": "HRconv"} | {
    f"conv_up{i}": f"upconv{i}" for i in (1, 2, 3)
}


def _ldm_unet(name: str, part: Part) -> str:
    if ".resnets." in name:
        name = swap(name, _UNET_RESNET)
    found = re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)\.(.+)", name)
    if not found:
        return swap(name, _UNET_ENDS)
    side, level, kind, layer, rest = found[1], int(found[2]), found[3], int(found[4]), found[5]
    period = part.config["layers_per_block"] + 1
    if kind == "downsamplers":
        return f"input_blocks.{(level + 1) * period}.0.{swap(rest, {'conv': 'op'})}"
    if kind == "upsamplers":
        slot = 2 if "CrossAttn" in part.config["up_block_types"][level] else 1
        return f"output_blocks.{(level + 1) * period - 1}.{slot}.{rest}"
    block = level * period + layer
    where = f"input_blocks.{block + 1}" if side == "down" else f"output_blocks.{block}"
    return f"{where}.{int(kind == 'attentions')}.{rest}"


def _ldm_vae(name: str, part: Part) -> str:
    top = len(part.config["block_out_channels"]) - 1
    return swap(name, _VAE | {f"up_blocks.{i}": f"up.{top - i}" for i in range(top + 1)})


def _old_esrgan(name: str, part: Part) -> str:
    doublings = part.config["doublings"]
    layers = {
        "conv_first": "model.0",
        "body": "model.1.sub",
        "conv_body": f"model.1.sub.{part.config['blocks']}",
        "conv_hr": f"model.{3 * doublings + 2}",
        "conv_last": f"model.{3 * doublings + 4}",
    }
    layers |= {f"conv_up{i}": f"model.{3 * i}" for i in range(1, doublings + 1)}
    return swap(name, layers | _DENSE_BLOCKS | {f"conv{i}": f"conv{i}.0" for i in range(1, 6)})


_NAMINGS: dict[Naming, Callable[[str, Part], str]] = {
    "same": lambda name, _: name,
    "ldm_unet": _ldm_unet,
    "ldm_vae": _ldm_vae,
    "old_vae": lambda name, _: swap(name, _OLD_VAE),
    "wan_vae": lambda name, _: swap(name, _WAN_RESNET | _WAN_VAE),
    "clip": encoder_names.clip,
    "open_clip": encoder_names.open_clip,
    "t5": encoder_names.t5,
    "llama_cpp_t5": encoder_names.llama_cpp_t5,
    "llama_cpp_llm": encoder_names.llama_cpp_llm,
    "flux": dit_names.flux,
    "sd3": dit_names.sd3,
    "pixart": dit_names.pixart,
    "z_image": dit_names.z_image,
    "old_esrgan": _old_esrgan,
    "esrgan": lambda name, _: swap(name, _ESRGAN | _DENSE_BLOCKS),
}


def origin_of(parameter: str, part: Part) -> Origin:
    return Origin.parse(_NAMINGS[part.naming](parameter, part))
