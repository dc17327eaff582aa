"""The facts about PixArt-Sigma and PixArt-alpha."""

import math
from dataclasses import replace

from pipelines.configs.dits import Naming, mlp_rules, transformer_activations
from pipelines.configs.t5 import T5_XXL
from pipelines.families.sd.spec import SD1
from pipelines.families.sdxl.spec import SDXL
from pipelines.formats.index import CheckpointIndex
from pipelines.formats.key_map import fused, rename_segments
from pipelines.specs.component import ComponentSpec, Config
from pipelines.specs.family import BetaSchedule, FamilySpec, SamplingDefaults

_HEAD_WIDTH = 72
_ALPHA_TOKENS = 120
_CELLS_AT_512 = 64
_RULES = {
    "pos_embed.proj": "x_embedder.proj",
    **mlp_rules("caption_projection", "y_embedder.y_proj", "fc1", "fc2"),
    **mlp_rules("adaln_single.emb.timestep_embedder", "t_embedder"),
    **mlp_rules("adaln_single.emb.resolution_embedder", "csize_embedder"),
    **mlp_rules("adaln_single.emb.aspect_ratio_embedder", "ar_embedder"),
    "adaln_single.linear": "t_block.1",
    "transformer_blocks": "blocks",
    **fused("attn1.to_{}", "attn.qkv"),
    "attn1.to_out.0": "attn.proj",
    "attn2.to_q": "cross_attn.q_linear",
    **fused("attn2.to_{}", "cross_attn.kv_linear", runs=2, letters="kv"),
    "attn2.to_out.0": "cross_attn.proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
    "proj_out": "final_layer.linear",
}


def pixart_keys(name: str, part: ComponentSpec) -> str:
    """Map to its makers' names."""
    if name == "scale_shift_table":
        return f"final_layer.{name}"
    return rename_segments(name, _RULES)


def _read(header: CheckpointIndex, stated: Config | None, *, alpha: bool) -> ComponentSpec | None:
    """Read a model of one generation.

    Two tables that the network does not need tell its generation and size, where they remain.
    """
    if not header.has("t_block.") and not header.has("adaln_single."):
        return None
    naming = Naming(header, pixart_keys, marker="t_block.")
    width, text_width = naming.linear_shape("y_embedder.y_proj.fc1", "caption_projection.linear_1")
    takes_size = header.has(naming.pick("csize_embedder.", "adaln_single.emb.resolution_embedder."))
    null_prompt = naming.pick("y_embedder.y_embedding", "caption_projection.y_embedding")
    tokens = header[null_prompt].values / text_width if null_prompt in header else None
    if alpha != (takes_size or tokens == _ALPHA_TOKENS):
        return None
    if "pos_embed" in header:
        cells = 2 * math.isqrt(header["pos_embed"].values // width)
    else:
        cells = _CELLS_AT_512 if alpha and not takes_size else 2 * _CELLS_AT_512
    interpolation_scale = max(1, cells // _CELLS_AT_512) if alpha else cells / _CELLS_AT_512
    config = {
        "num_layers": header.count(naming.pick("blocks.", "transformer_blocks.")),
        "num_attention_heads": width // _HEAD_WIDTH,
        "cross_attention_dim": width,
        "caption_channels": text_width,
        "sample_size": cells,
        # Where a folder leaves it unstated, diffusers derives it from the stated size.
        "interpolation_scale": None if stated else interpolation_scale,
        "use_additional_conditions": takes_size,
    }
    used = header.without(r"pos_embed$|.*\.y_embedding$")
    return ComponentSpec(config | (stated or {}), used, naming.key_map)


def _detect_sigma(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    return _read(header, stated, alpha=False)


def _detect_alpha(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    return _read(header, stated, alpha=True)


def _alpha_by_its_vae(vae_config: Config) -> FamilySpec | None:
    """Tell a small PixArt-alpha in a folder, whose transformer looks like Sigma's."""
    is_alpha = vae_config.get("scaling_factor") == PIXART_ALPHA.latent_format.scale
    return PIXART_ALPHA if is_alpha else None


def _activations(config: Config, cells: int) -> int:
    return transformer_activations(config["cross_attention_dim"], cells)


PIXART_SIGMA = FamilySpec(
    name="pixart",
    label="PixArt-Sigma",
    lora_markers=((r"(attn2_to_k|cross_attn_kv_linear):1152", "PixArt"),),
    model_module="pipelines.families.pixart.model",
    detect=_detect_sigma,
    lookalikes=((r"^patchify_proj\.", "an LTX video model"),),
    variant_for_vae=_alpha_by_its_vae,
    key_map=pixart_keys,
    encoders=(replace(T5_XXL, context_key="caption_channels", masked=True, kept_padding=0),),
    vae=SDXL.vae,
    latent_format=replace(SDXL.latent_format, patch_size=2),
    activations=_activations,
    defaults=SamplingDefaults(steps=20, cfg_scale=4.5, sampler="dpm++2m", scheduler="sgm_uniform"),
    noise=BetaSchedule(0.0001, 0.02, root=1),
)

PIXART_ALPHA: FamilySpec = replace(
    PIXART_SIGMA,
    name="pixart_alpha",
    label="PixArt-alpha",
    detect=_detect_alpha,
    variant_for_vae=None,
    vae=SD1.vae,
    latent_format=replace(SD1.latent_format, patch_size=2),
)

SPECS = (PIXART_SIGMA, PIXART_ALPHA)
