"""The name under which a file stores each of a network's parameters.

Mapping this way round lets an error name a missing tensor as the file would spell it.
"""

import re
from collections.abc import Callable

from pipelines.catalog.parts import Naming, Part

Rules = dict[str, str]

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
_OPEN_CLIP = {
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding.weight": "positional_embedding",
    "text_projection.weight": "text_projection",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}
_DENSE_BLOCKS = {f"rdb{i}": f"RDB{i}" for i in (1, 2, 3)}
_ESRGAN = {"body": "RRDB_trunk", "conv_body": "trunk_conv", "conv_hr": "HRconv"} | {
    f"conv_up{i}": f"upconv{i}" for i in (1, 2, 3)
}


def _swap(name: str, rules: Rules) -> str:
    """Replace whole dotted segments."""
    dotted = f".{name}."
    for ours, theirs in rules.items():
        dotted = dotted.replace(f".{ours}.", f".{theirs}.")
    return dotted[1:-1]


def _ldm_unet(name: str, part: Part) -> str:
    if ".resnets." in name:
        name = _swap(name, _UNET_RESNET)
    found = re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)\.(.+)", name)
    if not found:
        return _swap(name, _UNET_ENDS)
    side, level, kind, layer, rest = found[1], int(found[2]), found[3], int(found[4]), found[5]
    period = part.config["layers_per_block"] + 1
    if kind == "downsamplers":
        return f"input_blocks.{(level + 1) * period}.0.{_swap(rest, {'conv': 'op'})}"
    if kind == "upsamplers":
        slot = 2 if "CrossAttn" in part.config["up_block_types"][level] else 1
        return f"output_blocks.{(level + 1) * period - 1}.{slot}.{rest}"
    block = level * period + layer
    where = f"input_blocks.{block + 1}" if side == "down" else f"output_blocks.{block}"
    return f"{where}.{int(kind == 'attentions')}.{rest}"


def _ldm_vae(name: str, part: Part) -> str:
    top = len(part.config["block_out_channels"]) - 1
    return _swap(name, _VAE | {f"up_blocks.{i}": f"up.{top - i}" for i in range(top + 1)})


def _clip(name: str, part: Part) -> str:
    bare = name.removeprefix("text_model.")
    nested = part.header.has("text_model.") and not bare.startswith("text_projection")
    return f"text_model.{bare}" if nested else bare


def _open_clip(name: str, part: Part) -> str:
    return re.sub(r"[qkv]_proj\.", "in_proj_", _swap(name.removeprefix("text_model."), _OPEN_CLIP))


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
    return _swap(name, layers | _DENSE_BLOCKS | {f"conv{i}": f"conv{i}.0" for i in range(1, 6)})


_NAMINGS: dict[Naming, Callable[[str, Part], str]] = {
    "same": lambda name, _: name,
    "ldm_unet": _ldm_unet,
    "ldm_vae": _ldm_vae,
    "old_vae": lambda name, _: _swap(name, _OLD_VAE),
    "clip": _clip,
    "open_clip": _open_clip,
    "old_esrgan": _old_esrgan,
    "esrgan": lambda name, _: _swap(name, _ESRGAN | _DENSE_BLOCKS),
}


def stored_name(parameter: str, part: Part) -> str:
    return _NAMINGS[part.naming](parameter, part)
