"""The facts about Qwen-Image."""

import math

from pipelines.configs.causal_vae import CAUSAL_3D_VAE, has_nested_levels
from pipelines.configs.dits import ROTARY_HEAD_WIDTH, transformer_activations
from pipelines.configs.qwen import QWEN2
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec, Config, same_keys
from pipelines.specs.encoder_spec import EncoderSpec
from pipelines.specs.family import FamilySpec, FlowSchedule, SamplingDefaults
from pipelines.specs.latent_format import LatentFormat
from pipelines.specs.vae_spec import VaeSpec

_PATCH_WIDTH = 64  # 2x2 cells of 16 channels
_VERSION_21_LATENT_CHANNELS = 64
_SYSTEM_PROMPT = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
)


def _detect(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    if not header.has("transformer_blocks.0.img_mod."):
        return None
    if stated and stated.get("zero_cond_t"):
        raise ModelError(f"{header.path}: it looks like Qwen-Image-Edit, which is not supported")
    inputs = header.side("img_in.weight", 1)
    if inputs != _PATCH_WIDTH:
        raise ModelError(
            f"{header.path}: it is a Qwen-Image variant with {inputs} inputs, "
            "which is not supported"
        )
    config = {
        "num_layers": header.count("transformer_blocks."),
        "num_attention_heads": header.side("txt_in.weight") // ROTARY_HEAD_WIDTH,
        "joint_attention_dim": header.side("txt_in.weight", 1),
    }
    return ComponentSpec(config | (stated or {}), header, same_keys)


def _name_relative(header: CheckpointIndex) -> str | None:
    if header.has("txt_in.text_norm.") and header.has("modulation."):
        return "Qwen-Image 2.1"
    if has_nested_levels(header):  # as Wan 2.2's VAE has too
        for name in ("conv2.weight", "post_quant_conv.weight"):
            if name in header and header[name].shape[:1] == (_VERSION_21_LATENT_CHANNELS,):
                return "the VAE of Qwen-Image 2.1"
    return None


def _activations(config: Config, cells: int) -> int:
    return transformer_activations(ROTARY_HEAD_WIDTH * config["num_attention_heads"], cells)


QWEN_IMAGE = FamilySpec(
    name="qwen_image",
    label="Qwen-Image",
    lora_markers=(
        (r"transformer_blocks_[2-5][0-9]_attn_add_k_proj:3072|_mlp_net_2:12288", "Qwen-Image"),
    ),
    model_module="pipelines.families.qwen_image.model",
    detect=_detect,
    lookalikes=(
        (r"^__index_timestep_zero__", "Qwen-Image-Edit"),
        (r"\.addition_t_embedding\.", "Qwen-Image-Layered"),
    ),
    name_relative=_name_relative,
    encoders=(
        EncoderSpec(
            slot="llm",
            architecture=QWEN2,
            context_key="joint_attention_dim",
            comfyui_name="qwen25_7b",
            file_names=r"qwen.?2.?5.vl.7b(.instruct)?",
            system_prompt=_SYSTEM_PROMPT,
        ),
    ),
    vae=VaeSpec(CAUSAL_3D_VAE),
    latent_format=LatentFormat(channels=16, patch_size=2),
    activations=_activations,
    overflows_fp16=True,
    size=1328,
    defaults=SamplingDefaults(steps=30, cfg_scale=4.0, sampler="euler", scheduler="simple"),
    noise=FlowSchedule(math.exp(0.5), growth=(0.9 - 0.5) / (8192 - 256), last_sigma=0.02),
    keeps_guided_length=True,
)

SPECS = (QWEN_IMAGE,)
