"""The text encoders' parameters, under transformers', OpenCLIP's and llama.cpp's names."""

from pipelines.formats.key_map import fused, rename_segments
from pipelines.specs.model import ComponentSpec

_PROJECTION = "text_projection"
_OPEN_CLIP = {
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding.weight": "positional_embedding",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "self_attn": "attn",
    **fused("{}_proj.weight", "in_proj_weight"),
    **fused("{}_proj.bias", "in_proj_bias"),
    "fc1": "c_fc",
    "fc2": "c_proj",
}
_OPEN_CLIP_VISION = {
    "embeddings.class_embedding": "class_embedding",
    "embeddings.patch_embedding": "conv1",
    "pre_layrnorm": "ln_pre",
    "post_layernorm": "ln_post",
    "visual_projection.weight": "proj[transposed]",
}
_LLAMA_CPP_T5 = {
    "embed_tokens": "token_embd",
    "final_layer_norm": "enc.output_norm",
    "block": "enc.blk",
    **{f"layer.0.SelfAttention.{x}": f"attn_{x}" for x in "qkvo"},
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.layer_norm": "ffn_norm",
    "layer.1.DenseReluDense.wi_0": "ffn_gate",
    "layer.1.DenseReluDense.wi_1": "ffn_up",
    "layer.1.DenseReluDense.wi": "ffn_up",
    "layer.1.DenseReluDense.wo": "ffn_down",
}
# llama.cpp reorders the rows of Llama's queries and keys, but not of Qwen's.
_LLAMA_CPP_LLM = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "layers": "blk",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


def clip(name: str, part: ComponentSpec) -> str:
    bare, header = name.removeprefix("text_model."), part.header
    if bare.startswith(_PROJECTION):
        if f"text_model.{_PROJECTION}" not in header:
            return bare
        # stable-diffusion.cpp's converter moves it here, and leaves SDXL's the way OpenCLIP has it.
        turned = header.prefix.startswith("cond_stage_model.")
        return f"text_model.{_PROJECTION}" + ("[transposed]" if turned else "")
    stored = f"text_model.{bare}" if header.has("text_model.") else bare
    return stored if stored in header else _still_fused(stored, part)


def _still_fused(stored: str, part: ComponentSpec) -> str:
    """The same converter renames OpenCLIP's attention without splitting it."""
    marked = rename_segments(stored, fused("{}_proj", "in_proj"))
    return marked if marked.partition("[")[0] + ".weight" in part.header else stored


def open_clip(name: str, part: ComponentSpec) -> str:
    if name.startswith(_PROJECTION):  # OpenCLIP multiplies from the right, unless it is a layer
        return name if name in part.header else f"{_PROJECTION}[transposed]"
    return rename_segments(name.removeprefix("text_model."), _OPEN_CLIP)


def t5(name: str, part: ComponentSpec) -> str:
    shared = name == "embed_tokens.weight" and f"encoder.{name}" not in part.header
    return "shared.weight" if shared else f"encoder.{name}"


def llama_cpp_t5(name: str, part: ComponentSpec) -> str:
    return rename_segments(name, _LLAMA_CPP_T5)


def llama_cpp_llm(name: str, part: ComponentSpec) -> str:
    return rename_segments(name, _LLAMA_CPP_LLM)


def clip_vision(name: str, part: ComponentSpec) -> str:
    bare = name.removeprefix("vision_model.")
    return bare if bare in part.header else f"vision_model.{bare}"


def open_clip_vision(name: str, part: ComponentSpec) -> str:
    return rename_segments(name.removeprefix("vision_model."), _OPEN_CLIP_VISION | _OPEN_CLIP)


def photomaker(name: str, part: ComponentSpec) -> str:
    return clip_vision(name.removeprefix("clip."), part)
