"""CLIP's text encoder, under transformers' or OpenCLIP's names."""

from pipelines.formats.index import CheckpointIndex
from pipelines.formats.key_map import fused, rename_segments
from pipelines.specs.component import ComponentSpec, Config, KeyMap
from pipelines.specs.encoder_spec import EncoderArchitecture, EncoderSpec

_HEAD_WIDTH = 64
_IGNORED_KEYS = r".*\.position_ids$|logit_scale|attn_mask|vision_model\.|visual"
_PROJECTION = "text_projection"
OPEN_CLIP_RULES = {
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


def clip_keys(name: str, part: ComponentSpec) -> str:
    """Map to transformers' names, also as stable-diffusion.cpp's converter leaves them."""
    header = part.header
    bare = name.removeprefix("text_model.")
    if bare.startswith(_PROJECTION):
        moved = f"text_model.{_PROJECTION}"
        if moved not in header:
            return bare
        # The converter moves it here, and leaves SDXL's the way round that OpenCLIP has it.
        return f"{moved}[transposed]" if header.prefix.startswith("cond_stage_model.") else moved
    stored = f"text_model.{bare}" if header.has("text_model.") else bare
    if stored in header:
        return stored
    # The converter also renames OpenCLIP's attention without splitting it.
    still_fused = rename_segments(stored, fused("{}_proj", "in_proj"))
    return still_fused if still_fused.partition("[")[0] + ".weight" in header else stored


def open_clip_keys(name: str, part: ComponentSpec) -> str:
    """Map to OpenCLIP's names."""
    if name.startswith(_PROJECTION):  # OpenCLIP multiplies from the right, unless it is a layer
        return name if name in part.header else f"{_PROJECTION}[transposed]"
    return rename_segments(name.removeprefix("text_model."), OPEN_CLIP_RULES)


def is_clip(header: CheckpointIndex) -> bool:
    """Say whether the tensors hold CLIP's text half."""
    if not any("token_embedding.weight" in name for name in header.tensors):
        return False
    # A checkpoint that needs only the vision half may keep the vocabulary, but none of the layers.
    return header.has("transformer.") or "visual.proj" not in header


def with_stated_config(config: Config, stated: Config | None) -> Config:
    """Let a folder's config correct the inferred one, but for the layers that are run."""
    corrected = {key: (stated or {}).get(key, value) for key, value in config.items()}
    return corrected | {"num_hidden_layers": config["num_hidden_layers"]}


def read_clip(header: CheckpointIndex, spec: EncoderSpec, stated: Config | None) -> ComponentSpec:
    """Infer a CLIP text encoder's config, and leave out the tensors that the family never uses."""
    header = header.without(_IGNORED_KEYS)
    if not spec.projected:
        header = header.without(r"(text_model\.)?text_projection")
    key_map: KeyMap
    if "token_embedding.weight" in header or header.has("transformer.resblocks."):
        key_map = open_clip_keys
        vocabulary = "token_embedding.weight"
        positions = "positional_embedding"
        layers = "transformer.resblocks."
        mlp = "mlp.c_fc"
    else:
        key_map = clip_keys
        inner = "text_model." if header.has("text_model.") else ""
        vocabulary = f"{inner}embeddings.token_embedding.weight"
        positions = f"{inner}embeddings.position_embedding.weight"
        layers = f"{inner}encoder.layers."
        mlp = "mlp.fc1"
    depth = header.count(layers)
    if spec.used_layers:
        depth = min(depth, spec.used_layers)
    width = header.side(vocabulary, 1)
    config = {
        "vocab_size": header.side(vocabulary),
        "max_position_embeddings": header.side(positions),  # Long-CLIP has more than 77
        "hidden_size": width,
        "intermediate_size": header.side(f"{layers}0.{mlp}.weight"),
        "num_hidden_layers": depth,
        "num_attention_heads": max(1, width // _HEAD_WIDTH),
        "hidden_act": "gelu" if spec.open_clip else "quick_gelu",
    }
    # SD3's CLIP-L has the identity for a projection, so most files leave it out.
    has_projection = any(_PROJECTION in name for name in header.tensors)
    if spec.projected and (spec.open_clip or has_projection):
        config["projection_dim"] = width
    used = header.without(rf"{layers}{depth}\.")
    return ComponentSpec(with_stated_config(config, stated), used, key_map)


CLIP = EncoderArchitecture(
    kind="clip", label="CLIP", slots=("clip_l", "clip_g"), matches=is_clip, read=read_clip
)
CLIP_L = EncoderSpec(slot="clip_l", architecture=CLIP, variant="L")
CLIP_G = EncoderSpec(
    slot="clip_g",
    architecture=CLIP,
    variant="G",
    folder="text_encoder_2",
    open_clip=True,
    pooled=True,
    projected=True,
)
