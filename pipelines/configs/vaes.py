"""Stable Diffusion's VAE, with 4 or 16 channels, and Wan 2.1's, which Qwen-Image uses."""

from pipelines.configs.video_unets import with_conditioning_encoder
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.model import ComponentSpec, Config, KeyMap

# A file from stable-diffusion.cpp's converter may hold both, and then the first is the one meant.
PREFIXES = ("vae.", "first_stage_model.")
TEMPORAL = "AutoencoderKLTemporalDecoder"  # Stable Video Diffusion's


def is_video_vae(part: ComponentSpec) -> bool:
    return "z_dim" in part.config


def _video_vae(header: CheckpointIndex) -> ComponentSpec:
    key_map: KeyMap = "wan_vae" if header.has("decoder.head.") else "same"
    norm, latent = ("head.0", "conv2") if key_map == "wan_vae" else ("norm_out", "post_quant_conv")
    config = {
        "base_dim": header.side(f"decoder.{norm}.gamma"),
        "z_dim": header.side(f"{latent}.bias"),
    }
    return ComponentSpec(
        config, header.without(r".*\.time_conv\."), key_map
    )  # a still never reaches those


def vae(header: CheckpointIndex, config: Config | None = None) -> ComponentSpec | None:
    """None if the tensors hold no VAE. `config` is a diffusers folder's."""
    header = with_conditioning_encoder(header).inside(PREFIXES).without(r"loss\.|model_ema\.")
    if "decoder.head.0.gamma" in header or "decoder.norm_out.gamma" in header:
        part = _video_vae(header)
        return ComponentSpec(part.config | (config or {}), part.header, part.key_map)
    if not header.has("decoder.conv_in."):
        return None
    key_map: KeyMap = "same"
    level, resnets = "encoder.down_blocks.", "resnets."
    if header.has("decoder.up."):
        key_map, level, resnets = "ldm_vae", "encoder.down.", "block."
    elif header.has("decoder.mid_block.attentions.0.query."):
        key_map = "old_vae"
    levels, channels = max(1, header.count(level)), header.side("decoder.conv_in.weight", 1)
    config = config or {
        "block_out_channels": [
            header.side(f"{level}{i}.{resnets}0.conv2.weight") for i in range(levels)
        ],
        "layers_per_block": header.count(f"{level}0.{resnets}"),
        "latent_channels": channels,
        "use_quant_conv": channels == 4 or header.has("quant_conv."),
        "use_post_quant_conv": channels == 4 or header.has("post_quant_conv."),
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
    }
    if any(map(header.has, ("decoder.time_conv_out.", "decoder.conv_out.time_mix_conv."))):
        config = config | {"_class_name": TEMPORAL}
        key_map = "svd_vae" if key_map == "ldm_vae" else key_map
    return ComponentSpec(config, header, key_map)


def latent_channels(part: ComponentSpec) -> int:
    return int(part.config.get("z_dim") or part.config.get("latent_channels", 4))
