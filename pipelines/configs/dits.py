"""The diffusion transformers, under their makers' names or diffusers'."""

import math

from pipelines.errors import ModelError
from pipelines.families.registry import FAMILIES
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import FamilySpec
from pipelines.specs.model import ComponentSpec, Config, KeyMap

_PATCH = 64  # 2x2 cells of 16 channels
_ROTARY_HEAD = 128
_FLUX_VARIANTS = {384: "FLUX.1 Fill", 128: "FLUX.1 Canny or Depth", 196: "Flex.2"}  # by input width
_ALPHA_TOKENS = 120


class _Spelling:
    """Picks one of two names for the same thing, by whose names the file uses."""

    def __init__(self, header: CheckpointIndex, original: KeyMap, mark: str) -> None:
        self.header, self._original = header, header.has(mark)
        self.key_map: KeyMap = original if self._original else "same"

    def __call__(self, original: str, diffusers: str) -> str:
        return original if self._original else diffusers

    def shape(self, original: str, diffusers: str) -> tuple[int, int]:
        name = f"{self(original, diffusers)}.weight"
        return self.header.side(name), self.header.side(name, 1)


def flux(header: CheckpointIndex) -> tuple[FamilySpec, ComponentSpec]:
    spelt = _Spelling(header, "flux", "double_blocks.")
    width, inputs = spelt.shape("img_in", "x_embedder")
    if inputs != _PATCH:
        variant = _FLUX_VARIANTS.get(inputs, f"a FLUX variant with {inputs} inputs")
        raise ModelError(f"{header.path}: it is {variant}, which is not supported")
    config: Config = {
        "in_channels": inputs,
        "num_layers": header.count(spelt("double_blocks.", "transformer_blocks.")),
        "num_single_layers": header.count(spelt("single_blocks.", "single_transformer_blocks.")),
        "num_attention_heads": width // _ROTARY_HEAD,
        "joint_attention_dim": spelt.shape("txt_in", "context_embedder")[1],
    }
    if header.has("distilled_guidance_layer."):
        name = "chroma"
        config["approximator_hidden_dim"] = header.side("distilled_guidance_layer.in_proj.weight")
        config["approximator_layers"] = header.count("distilled_guidance_layer.layers.")
    else:
        guided = header.has(spelt("guidance_in.", "time_text_embed.guidance_embedder."))
        pooled = spelt.shape("vector_in.in_layer", "time_text_embed.text_embedder.linear_1")
        name = "flux" if guided else "flux_schnell"
        config |= {"guidance_embeds": guided, "pooled_projection_dim": pooled[1]}
    return FAMILIES[name], ComponentSpec(config, header, spelt.key_map)


def sd3(header: CheckpointIndex) -> tuple[FamilySpec, ComponentSpec]:
    spelt = _Spelling(header, "sd3", "joint_blocks.")
    width, text_width = spelt.shape("context_embedder", "context_embedder")
    layers = header.count(spelt("joint_blocks.", "transformer_blocks."))
    block = spelt("joint_blocks.{}.x_block.", "transformer_blocks.{}.")
    positions = header[spelt("pos_embed", "pos_embed.pos_embed")].values // width
    normed = header.has(block.format(0) + spelt("attn.ln_q.", "attn.norm_q."))
    pooled = spelt.shape("y_embedder.mlp.0", "time_text_embed.text_embedder.linear_1")
    config = {
        "num_layers": layers,
        "num_attention_heads": width // 64,
        "joint_attention_dim": text_width,
        "caption_projection_dim": width,
        "pooled_projection_dim": pooled[1],
        "pos_embed_max_size": math.isqrt(positions),
        "dual_attention_layers": [
            i for i in range(layers) if header.has(block.format(i) + "attn2")
        ],
        "qk_norm": "rms_norm" if normed else None,
    }
    return FAMILIES["sd3"], ComponentSpec(config, header, spelt.key_map)


def pixart(header: CheckpointIndex) -> tuple[FamilySpec, ComponentSpec]:
    """Two tables that the network does not need tell its size and generation, where they remain."""
    spelt = _Spelling(header, "pixart", "t_block.")
    width, text_width = spelt.shape("y_embedder.y_proj.fc1", "caption_projection.linear_1")
    sized = header.has(spelt("csize_embedder.", "adaln_single.emb.resolution_embedder."))
    null_prompt = header.tensors.get(spelt("y_embedder", "caption_projection") + ".y_embedding")
    alpha = sized or (null_prompt is not None and null_prompt.values == _ALPHA_TOKENS * text_width)
    cells = 64 if alpha and not sized else 128
    if "pos_embed" in header:
        cells = 2 * math.isqrt(header["pos_embed"].values // width)
    config = {
        "num_layers": header.count(spelt("blocks.", "transformer_blocks.")),
        "num_attention_heads": width // 72,
        "cross_attention_dim": width,
        "caption_channels": text_width,
        "sample_size": cells,
        "interpolation_scale": max(1, cells // 64) if alpha else cells / 64,
        "use_additional_conditions": sized,
    }
    part = ComponentSpec(config, header.without(r"pos_embed$|.*\.y_embedding$"), spelt.key_map)
    return FAMILIES["pixart_alpha" if alpha else "pixart"], part


def qwen_image(header: CheckpointIndex) -> tuple[FamilySpec, ComponentSpec]:
    config = {
        "num_layers": header.count("transformer_blocks."),
        "num_attention_heads": header.side("txt_in.weight") // _ROTARY_HEAD,
        "joint_attention_dim": header.side("txt_in.weight", 1),
    }
    return FAMILIES["qwen_image"], ComponentSpec(config, header, "same")


def z_image(header: CheckpointIndex) -> tuple[FamilySpec, ComponentSpec]:
    width = header.side("cap_embedder.1.weight")
    config = {
        "dim": width,
        "n_layers": header.count("layers."),
        "n_refiner_layers": header.count("noise_refiner."),
        "n_heads": width // _ROTARY_HEAD,
        "n_kv_heads": width // _ROTARY_HEAD,
        "cap_feat_dim": header.side("cap_embedder.1.weight", 1),
        "axes_lens": [1536, 512, 512],
    }
    key_map = _Spelling(header, "z_image", "x_embedder.").key_map
    return FAMILIES["z_image"], ComponentSpec(config, header.without(r"norm_final\."), key_map)
