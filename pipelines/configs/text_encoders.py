"""Text encoders: CLIP, T5 and Qwen, under transformers', OpenCLIP's or llama.cpp's names."""

import math

from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import EncoderKind, EncoderSpec
from pipelines.specs.model import ComponentSpec, Config, KeyMap

LABELS: dict[EncoderKind, str] = {"clip": "CLIP", "t5": "T5", "qwen2": "Qwen2.5", "qwen3": "Qwen3"}
LLM_PREFIXES = ("model.language_model.", "language_model.", "model.")
_CLIP_BAGGAGE = r".*\.position_ids$|logit_scale|attn_mask|vision_model\.|visual"


def encoder_kind(header: CheckpointIndex) -> EncoderKind | None:
    names = "\n".join(header.tensors)
    if "SelfAttention.q." in names or header.has("enc.blk."):
        return "t5"
    if "mlp.gate_proj." in names or header.has("blk."):
        return "qwen3" if "q_norm." in names else "qwen2"
    # SVD's checkpoint keeps the text half's vocabulary, but none of its layers.
    if "token_embedding.weight" in names and (
        header.has("transformer.") or "visual.proj" not in header
    ):
        return "clip"
    return "vision" if "class_embedding" in names else None


def vision(header: CheckpointIndex) -> ComponentSpec:
    header = header.inside(["visual."]).without(r".*\.position_ids$")
    if "proj" in header:
        key_map: KeyMap = "open_clip_vision"
        patches, positions, layer = "conv1", "positional_embedding", "transformer.resblocks."
        widening, projection = "mlp.c_fc", header.side("proj", 1)
    else:
        key_map, inner = "clip_vision", "vision_model."
        patches, layer = f"{inner}embeddings.patch_embedding", f"{inner}encoder.layers."
        positions, widening = f"{inner}embeddings.position_embedding.weight", "mlp.fc1"
        nested = f"{inner}visual_projection.weight"  # in stable-diffusion.cpp's PhotoMaker file
        projection = header.side(nested if nested in header else nested.removeprefix(inner))
    width, patch = header.side(f"{patches}.weight"), header.side(f"{patches}.weight", -1)
    huge = width == 1280  # OpenCLIP's ViT-H, where the other is OpenAI's ViT-L
    config = {
        "hidden_size": width,
        "intermediate_size": header.side(f"{layer}0.{widening}.weight"),
        "num_hidden_layers": header.count(layer),
        "num_attention_heads": max(1, width // (80 if huge else 64)),
        "hidden_act": "gelu" if huge or key_map == "open_clip_vision" else "quick_gelu",
        "patch_size": patch,
        "image_size": patch * math.isqrt(header.side(positions)),
        "projection_dim": projection,
    }
    return ComponentSpec(config, header, key_map)


def _clip(header: CheckpointIndex, encoder: EncoderSpec) -> ComponentSpec:
    header = header.without(_CLIP_BAGGAGE)
    if not encoder.projected:
        header = header.without(r"(text_model\.)?text_projection")
    if "token_embedding.weight" in header or header.has("transformer.resblocks."):
        key_map: KeyMap = "open_clip"
        table, layer, widening = "token_embedding", "transformer.resblocks.", "mlp.c_fc"
    else:
        key_map = "clip"
        inner = "text_model." if header.has("text_model.") else ""
        table, layer = f"{inner}embeddings.token_embedding", f"{inner}encoder.layers."
        widening = "mlp.fc1"
    layers = min(header.count(layer), encoder.used_layers or header.count(layer))
    width = header.side(f"{table}.weight", 1)
    config = {
        "vocab_size": header.side(f"{table}.weight"),
        "hidden_size": width,
        "intermediate_size": header.side(f"{layer}0.{widening}.weight"),
        "num_hidden_layers": layers,
        "num_attention_heads": max(1, width // 64),
        "hidden_act": "gelu" if encoder.open_clip else "quick_gelu",
    }
    # SD3's CLIP-L has the identity for a projection, so most files leave it out.
    if encoder.projected and (encoder.open_clip or "text_projection" in "".join(header.tensors)):
        config["projection_dim"] = width
    return ComponentSpec(config, header.without(rf"{layer}{layers}\."), key_map)


def _t5(header: CheckpointIndex) -> ComponentSpec:
    header = header.without(r"decoder\.|dec\.|lm_head\.|output\.|logit_scale")
    if header.has("enc.blk."):
        key_map: KeyMap = "llama_cpp_t5"
        table, layer = "token_embd", "enc.blk."
        query, bias, last, gate = "attn_q", "attn_rel_b", "ffn_down", "ffn_gate"
    else:
        key_map, table, layer = "t5", "shared", "encoder.block."
        query, bias = (f"layer.0.SelfAttention.{n}" for n in ("q", "relative_attention_bias"))
        last, gate = (f"layer.1.DenseReluDense.{name}" for name in ("wo", "wi_0"))
        if "shared.weight" in header:
            header = header.without(r"encoder\.embed_tokens\.")  # the same table again
        elif header.has("encoder.embed_tokens."):
            table = "encoder.embed_tokens"
    heads = header.side(f"{layer}0.{bias}.weight", 1)
    config = {
        "vocab_size": header.side(f"{table}.weight"),
        "d_model": header.side(f"{table}.weight", 1),
        "d_kv": header.side(f"{layer}0.{query}.weight") // heads,
        "d_ff": header.side(f"{layer}0.{last}.weight", 1),
        "num_layers": header.count(layer),
        "num_heads": heads,
        "relative_attention_num_buckets": header.side(f"{layer}0.{bias}.weight"),
        "feed_forward_proj": "gated-gelu" if header.has(f"{layer}0.{gate}.") else "relu",
    }
    return ComponentSpec(config, header, key_map)


def _qwen(header: CheckpointIndex, encoder: EncoderSpec) -> ComponentSpec:
    """Of Qwen2.5-VL, only the language model: with no picture, its rotations are Qwen2's."""
    header = header.without(r"(model\.)?visual\.|lm_head\.|output\.|logit_scale")
    if header.has("blk."):
        key_map: KeyMap = "llama_cpp_llm"
        table, layer, norm = "token_embd", "blk.", "output_norm"
        query, key, widening, head_norm = "attn_q", "attn_k", "ffn_up", "attn_q_norm"
    else:
        key_map, header = "same", header.inside(LLM_PREFIXES)
        table, layer, norm, widening = "embed_tokens", "layers.", "norm", "mlp.up_proj"
        query, key, head_norm = (f"self_attn.{name}" for name in ("q_proj", "k_proj", "q_norm"))
    head = header.side(f"{layer}0.{head_norm}.weight") if encoder.kind == "qwen3" else 128
    layers = header.count(layer) - encoder.unused_layers
    config = {
        "vocab_size": header.side(f"{table}.weight"),
        "hidden_size": header.side(f"{table}.weight", 1),
        "intermediate_size": header.side(f"{layer}0.{widening}.weight"),
        "num_hidden_layers": layers,
        "num_attention_heads": header.side(f"{layer}0.{query}.weight") // head,
        "num_key_value_heads": header.side(f"{layer}0.{key}.weight") // head,
        "head_dim": head,
    }
    if encoder.unused_layers:
        header = header.without(rf"({layer}{layers}|{norm})\.")
    return ComponentSpec(config, header, key_map)


def text_encoder(
    header: CheckpointIndex, encoder: EncoderSpec, config: Config | None = None
) -> ComponentSpec:
    """`config` is a diffusers folder's."""
    if encoder.kind not in ("clip", "vision"):
        return _t5(header) if encoder.kind == "t5" else _qwen(header, encoder)
    part = _clip(header, encoder) if encoder.kind == "clip" else vision(header)
    stated = {key: (config or {}).get(key, value) for key, value in part.config.items()}
    layers = {"num_hidden_layers": part.config["num_hidden_layers"]}
    return ComponentSpec(stated | layers, part.header, part.key_map)


def text_width(part: ComponentSpec) -> int:
    if "patch_size" in part.config:
        return int(part.config["projection_dim"])
    return int(part.config.get("d_model") or part.config["hidden_size"])
