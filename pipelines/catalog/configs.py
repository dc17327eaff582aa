"""Network configs, inferred from the shapes in a single file."""

from pipelines.catalog.errors import ModelError
from pipelines.catalog.families import Encoder, Family
from pipelines.catalog.parts import Config, Naming, Part
from pipelines.catalog.stored import Header

_HEAD_WIDTH = 64
_CLIP_BAGGAGE = r".*\.position_ids$|logit_scale|attn_mask"


def unet_part(header: Header, family: Family) -> Part:
    blocks = header.count("input_blocks.")
    downsamplers = [i for i in range(blocks) if header.has(f"input_blocks.{i}.0.op.")]
    period = downsamplers[0] if downsamplers else blocks
    firsts = [1] + [i + 1 for i in downsamplers]
    channels = [header.side(f"input_blocks.{i}.0.out_layers.3.weight") for i in firsts]
    depths = [header.count(f"input_blocks.{i}.1.transformer_blocks.") for i in firsts]
    middle_depth = header.count("middle_block.1.transformer_blocks.")
    config: Config = {
        "in_channels": header.side("input_blocks.0.0.weight", 1),
        "out_channels": header.side("out.2.weight"),
        "block_out_channels": channels,
        "layers_per_block": period - 1,
        "down_block_types": ["CrossAttnDownBlock2D" if d else "DownBlock2D" for d in depths],
        "up_block_types": ["CrossAttnUpBlock2D" if d else "UpBlock2D" for d in depths[::-1]],
        # The middle block takes its depth from the last level.
        "transformer_layers_per_block": [d or 1 for d in depths[:-1]] + [middle_depth],
        "cross_attention_dim": header.side(
            "middle_block.1.transformer_blocks.0.attn2.to_k.weight", 1
        ),
        # Despite its name, diffusers reads this as the number of heads.
        "attention_head_dim": [family.heads or max(1, c // _HEAD_WIDTH) for c in channels],
        "use_linear_projection": family.heads is None,
    }
    if family.size_conditioned:
        config |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": header.side("label_emb.0.0.weight", 1),
        }
    if "time_embed.0.cond_proj.weight" in header:
        config["time_cond_proj_dim"] = header.side("time_embed.0.cond_proj.weight", 1)
    return Part(config, header, "ldm_unet")


def vae_part(header: Header, config: Config | None = None) -> Part:
    header = header.without(r"loss\.|model_ema\.")
    if not header.has("decoder.conv_in."):
        raise ModelError(f"{header.path}: it holds no Stable Diffusion VAE")
    naming: Naming = "same"
    level, resnets = "encoder.down_blocks.", "resnets."
    if header.has("decoder.up."):
        naming, level, resnets = "ldm_vae", "encoder.down.", "block."
    elif header.has("decoder.mid_block.attentions.0.query."):
        naming = "old_vae"
    levels = max(1, header.count(level))
    config = config or {
        "block_out_channels": [
            header.side(f"{level}{i}.{resnets}0.conv2.weight") for i in range(levels)
        ],
        "layers_per_block": header.count(f"{level}0.{resnets}"),
        "latent_channels": header.side("decoder.conv_in.weight", 1),
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
    }
    return Part(config, header, naming)


def text_encoder_part(header: Header, encoder: Encoder, config: Config | None = None) -> Part:
    header = header.without(_CLIP_BAGGAGE)
    if not encoder.projected:
        header = header.without("text_projection")
    if "token_embedding.weight" in header or header.has("transformer.resblocks."):
        naming: Naming = "open_clip"
        table, layer, widening = "token_embedding", "transformer.resblocks.", "mlp.c_fc"
        layers = min(header.count(layer), encoder.used_layers or header.count(layer))
        header = header.without(rf"transformer\.resblocks\.{layers}\.")
    else:
        naming = "clip"
        inner = "text_model." if header.has("text_model.") else ""
        table, layer = f"{inner}embeddings.token_embedding", f"{inner}encoder.layers."
        layers, widening = header.count(layer), "mlp.fc1"
    width = header.side(f"{table}.weight", 1)
    inferred = {
        "vocab_size": header.side(f"{table}.weight"),
        "hidden_size": width,
        "intermediate_size": header.side(f"{layer}0.{widening}.weight"),
        "num_hidden_layers": layers,
        "num_attention_heads": max(1, width // _HEAD_WIDTH),
        "hidden_act": "gelu" if encoder.open_clip else "quick_gelu",
        "projection_dim": width,
    }
    return Part(
        {key: (config or {}).get(key, value) for key, value in inferred.items()}, header, naming
    )
