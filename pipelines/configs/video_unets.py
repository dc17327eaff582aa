"""Stable Video Diffusion's UNet and VAE."""

from dataclasses import replace

from pipelines.families.registry import FAMILIES
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import FamilySpec
from pipelines.specs.model import ComponentSpec

CONDITIONING_VAE = "conditioner.embedders.3.encoder."


def unet(header: CheckpointIndex) -> tuple[FamilySpec, ComponentSpec]:
    original = header.has("input_blocks.")
    if original:
        blocks = header.count("input_blocks.")
        cuts = [i for i in range(blocks) if header.has(f"input_blocks.{i}.0.op.")]
        firsts, layers = [f"input_blocks.{i + 1}" for i in (0, *cuts)], min([*cuts, blocks]) - 1
        levels = [(f"{first}.0.out_layers.3", f"{first}.1.") for first in firsts]
    else:
        firsts = [f"down_blocks.{i}" for i in range(header.count("down_blocks."))]
        levels = [(f"{f}.resnets.0.spatial_res_block.conv2", f"{f}.attentions.") for f in firsts]
        layers = header.count("down_blocks.0.resnets.")
    middle = "middle_block.1" if original else "mid_block.attentions.0"
    channels = [header.side(f"{convolution}.weight") for convolution, _ in levels]
    kinds = ["CrossAttn" * header.has(attention) for _, attention in levels]
    config = {
        "in_channels": 8,
        "block_out_channels": channels,
        "layers_per_block": layers,
        "down_block_types": [f"{kind}DownBlockSpatioTemporal" for kind in kinds],
        "up_block_types": [f"{kind}UpBlockSpatioTemporal" for kind in kinds[::-1]],
        "cross_attention_dim": header.side(f"{middle}.transformer_blocks.0.attn2.to_k.weight", 1),
        "num_attention_heads": [max(1, width // 64) for width in channels],
    }
    return FAMILIES["svd"], ComponentSpec(config, header, "svd_unet" if original else "same")


def with_conditioning_encoder(header: CheckpointIndex) -> CheckpointIndex:
    """A checkpoint's decoder, and the other VAE's encoder, which is the one that drawing uses."""
    if not header.has(CONDITIONING_VAE):
        return header
    encoder = header.under(CONDITIONING_VAE).without(r"decoder\.|post_quant_conv\.")
    decoder = header.under("first_stage_model.").without(r"(?!decoder\.)")
    return replace(decoder, tensors=decoder.tensors | encoder.tensors)
