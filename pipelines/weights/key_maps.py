"""The name under which a file stores each of a network's parameters.

Mapping this way round lets an error name a missing tensor as the file would spell it.
"""

from collections.abc import Callable

from pipelines.configs import dit_keys, text_encoder_keys, unet_keys
from pipelines.formats.key_map import TensorSource, rename_segments
from pipelines.specs.model import ComponentSpec, KeyMap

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


def _old_esrgan(name: str, part: ComponentSpec) -> str:
    doublings = part.config["doublings"]
    layers = {
        "conv_first": "model.0",
        "body": "model.1.sub",
        "conv_body": f"model.1.sub.{part.config['blocks']}",
        "conv_hr": f"model.{3 * doublings + 2}",
        "conv_last": f"model.{3 * doublings + 4}",
    }
    layers |= {f"conv_up{i}": f"model.{3 * i}" for i in range(1, doublings + 1)}
    return rename_segments(
        name, layers | _DENSE_BLOCKS | {f"conv{i}": f"conv{i}.0" for i in range(1, 6)}
    )


def _taesd(name: str, part: ComponentSpec) -> str:
    _, layer, rest = name.split(".", 2)
    return f"{int(layer) + 1}.{rest}"


_NAMINGS: dict[KeyMap, Callable[[str, ComponentSpec], str]] = {
    "same": lambda name, _: name,
    "ldm_unet": unet_keys.ldm_unet,
    "ldm_vae": unet_keys.ldm_vae,
    "ldm_controlnet": unet_keys.ldm_controlnet,
    "svd_unet": unet_keys.svd_unet,
    "svd_vae": unet_keys.svd_vae,
    "taesd": _taesd,
    "taesd_diffusers": lambda name, _: name.removeprefix("layers."),
    "open_clip_vision": text_encoder_keys.open_clip_vision,
    "clip_vision": text_encoder_keys.clip_vision,
    "photomaker": text_encoder_keys.photomaker,
    "flux_controlnet": dit_keys.flux_controlnet,
    "old_vae": lambda name, _: rename_segments(name, _OLD_VAE),
    "wan_vae": lambda name, _: rename_segments(name, _WAN_RESNET | _WAN_VAE),
    "clip": text_encoder_keys.clip,
    "open_clip": text_encoder_keys.open_clip,
    "t5": text_encoder_keys.t5,
    "llama_cpp_t5": text_encoder_keys.llama_cpp_t5,
    "llama_cpp_llm": text_encoder_keys.llama_cpp_llm,
    "flux": dit_keys.flux,
    "sd3": dit_keys.sd3,
    "pixart": dit_keys.pixart,
    "z_image": dit_keys.z_image,
    "old_esrgan": _old_esrgan,
    "esrgan": lambda name, _: rename_segments(name, _ESRGAN | _DENSE_BLOCKS),
}


def tensor_source(parameter: str, part: ComponentSpec) -> TensorSource:
    origin = TensorSource.parse(_NAMINGS[part.key_map](parameter, part))
    if f"{origin.name}.1" in part.header:  # stable-diffusion.cpp renames the pieces without fusing
        return TensorSource(origin.name + (f".{origin.rows[0]}" if origin.rows[0] else ""))
    return origin
