"""The facts about Stable Diffusion 3 and 3.5."""

import math
from dataclasses import replace

from pipelines.configs.clip import CLIP_G, CLIP_L
from pipelines.configs.dits import Naming, transformer_activations
from pipelines.configs.t5 import T5_XXL
from pipelines.configs.vaes import KL_VAE
from pipelines.families.sd3.keys import sd3_keys
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec, Config
from pipelines.specs.family import FamilySpec, FlowSchedule, SamplingDefaults
from pipelines.specs.latent_format import LatentFormat
from pipelines.specs.vae_spec import VaeSpec

_HEAD_WIDTH = 64


def _detect(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    if not header.has("joint_blocks.") and not header.has("transformer_blocks.0.norm1_context."):
        return None
    naming = Naming(header, sd3_keys, marker="joint_blocks.")
    width, text_width = naming.linear_shape("context_embedder", "context_embedder")
    depth = header.count(naming.pick("joint_blocks.", "transformer_blocks."))
    block = naming.pick("joint_blocks.{}.x_block.", "transformer_blocks.{}.")
    positions = header[naming.pick("pos_embed", "pos_embed.pos_embed")].values // width
    has_qk_norm = header.has(block.format(0) + naming.pick("attn.ln_q.", "attn.norm_q."))
    _, pooled_width = naming.linear_shape(
        "y_embedder.mlp.0", "time_text_embed.text_embedder.linear_1"
    )
    config = {
        "num_layers": depth,
        "num_attention_heads": width // _HEAD_WIDTH,
        "joint_attention_dim": text_width,
        "caption_projection_dim": width,
        "pooled_projection_dim": pooled_width,
        "pos_embed_max_size": math.isqrt(positions),
        "dual_attention_layers": [
            index for index in range(depth) if header.has(block.format(index) + "attn2")
        ],
        "qk_norm": "rms_norm" if has_qk_norm else None,
    }
    return ComponentSpec(config | (stated or {}), header, naming.key_map)


def _activations(config: Config, cells: int) -> int:
    return transformer_activations(config["caption_projection_dim"], cells)


def _max_patches(config: Config) -> int | None:
    return config.get("pos_embed_max_size")


SD3 = FamilySpec(
    name="sd3",
    label="SD3",
    lora_markers=((r"joint_blocks_.*|attn_to_k:(1536|2432)", "SD3"),),
    model_module="pipelines.families.sd3.model",
    detect=_detect,
    key_map=sd3_keys,
    encoders=(
        replace(CLIP_L, pooled=True, projected=True),
        CLIP_G,
        replace(
            T5_XXL,
            folder="text_encoder_3",
            optional=True,
            context_key="joint_attention_dim",
            padded_to=256,
        ),
    ),
    vae=VaeSpec(KL_VAE, file_names=r"sd_?3", tiny_decoder="taesd3"),
    latent_format=LatentFormat(channels=16, patch_size=2, scale=1.5305, shift=0.0609),
    activations=_activations,
    max_patches=_max_patches,
    defaults=SamplingDefaults(steps=28, cfg_scale=4.5, sampler="euler", scheduler="simple"),
    noise=FlowSchedule(3.0),
    clip_skip=2,
    features=frozenset({"clip_skip", "slg"}),
)

SPECS = (SD3,)
