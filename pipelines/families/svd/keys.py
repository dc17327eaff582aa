"""The parameters of Stable Video Diffusion's UNet and VAE, under Stability's names."""

import re

from pipelines.configs.unet_keys import RESNET_RULES, ldm_unet_keys
from pipelines.configs.vaes import ldm_vae_keys
from pipelines.formats.key_map import rename_segments
from pipelines.specs.component import ComponentSpec

_TEMPORAL_RULES = {
    "temporal_res_block": "time_stack",
    "temporal_transformer_blocks": "time_stack",
    "time_pos_embed.linear_1": "time_pos_embed.0",
    "time_pos_embed.linear_2": "time_pos_embed.2",
}


def svd_unet_keys(name: str, part: ComponentSpec) -> str:
    """Map the UNet's names. Its spatial layers are where an image UNet has them."""
    name = rename_segments(name, _TEMPORAL_RULES).replace("spatial_res_block.", "")
    return ldm_unet_keys(name, part)


def svd_vae_keys(name: str, part: ComponentSpec) -> str:
    """Map the VAE's names. Its temporal blocks are the UNet's residual blocks."""
    if ".temporal_res_block." in name:
        name = rename_segments(name, RESNET_RULES | _TEMPORAL_RULES)
    name = re.sub(r"spatial_res_block\.|time_mixer\.", "", name)
    return ldm_vae_keys(rename_segments(name, {"time_conv_out": "conv_out.time_mix_conv"}), part)
