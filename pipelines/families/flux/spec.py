"""The facts about FLUX.1 dev and schnell."""

import math
from dataclasses import replace

from pipelines.configs.clip import CLIP_L
from pipelines.configs.dits import ROTARY_HEAD_WIDTH, Naming, transformer_activations
from pipelines.configs.t5 import T5_XXL
from pipelines.configs.vaes import KL_VAE
from pipelines.errors import ModelError
from pipelines.families.flux.keys import flux_controlnet_keys, flux_keys
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec, Config, same_keys
from pipelines.specs.family import ControlNetSpec, FamilySpec, FlowSchedule, SamplingDefaults
from pipelines.specs.latent_format import LatentFormat
from pipelines.specs.vae_spec import VaeSpec

_PATCH_WIDTH = 64  # 2x2 cells of 16 channels
_VARIANTS_BY_INPUTS = {384: "FLUX.1 Fill", 128: "FLUX.1 Canny or Depth", 196: "Flex.2"}
_MUST_EQUAL_DENOISERS = ("num_attention_heads", "joint_attention_dim", "pooled_projection_dim")


def has_flux_blocks(header: CheckpointIndex) -> bool:
    """Say whether the tensors are a transformer of double-stream, then single-stream blocks."""
    return header.has("double_blocks.") or header.has("single_transformer_blocks.")


def read_blocks(header: CheckpointIndex) -> ComponentSpec:
    """Infer the config of the blocks and their inputs, which Chroma has too."""
    naming = Naming(header, flux_keys, marker="double_blocks.")
    width, inputs = naming.linear_shape("img_in", "x_embedder")
    if inputs != _PATCH_WIDTH:
        variant = _VARIANTS_BY_INPUTS.get(inputs, f"a FLUX variant with {inputs} inputs")
        raise ModelError(f"{header.path}: it is {variant}, which is not supported")
    _, text_width = naming.linear_shape("txt_in", "context_embedder")
    single_blocks = naming.pick("single_blocks.", "single_transformer_blocks.")
    config = {
        "in_channels": inputs,
        "num_layers": header.count(naming.pick("double_blocks.", "transformer_blocks.")),
        "num_single_layers": header.count(single_blocks),
        "num_attention_heads": width // ROTARY_HEAD_WIDTH,
        "joint_attention_dim": text_width,
    }
    return ComponentSpec(config, header, naming.key_map)


def _takes_guidance(header: CheckpointIndex) -> bool:
    return header.has("guidance_in.") or header.has("time_text_embed.guidance_embedder.")


def _read(header: CheckpointIndex, stated: Config | None) -> ComponentSpec:
    part = read_blocks(header)
    naming = Naming(header, flux_keys, marker="double_blocks.")
    _, pooled_width = naming.linear_shape(
        "vector_in.in_layer", "time_text_embed.text_embedder.linear_1"
    )
    embedders = {"guidance_embeds": _takes_guidance(header), "pooled_projection_dim": pooled_width}
    return replace(part, config=part.config | embedders | (stated or {}))


def _detect_dev(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    if has_flux_blocks(header) and _takes_guidance(header):
        return _read(header, stated)
    return None


def _detect_schnell(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    if has_flux_blocks(header) and not _takes_guidance(header):
        return _read(header, stated)
    return None


def _read_controlnet(
    header: CheckpointIndex, stated: Config | None, denoiser: Config
) -> ComponentSpec | None:
    if not header.has("controlnet_blocks."):
        return None
    config = _read(header, None).config
    if any(config[key] != denoiser[key] for key in _MUST_EQUAL_DENOISERS):
        return None
    if header.has("controlnet_mode_embedder."):
        config["num_mode"] = header.side("controlnet_mode_embedder.weight")
    if header.has("input_hint_block."):  # XLabs' read pixels, and the others a latent
        config |= {"conditioning_embedding_channels": 16, "patch_size": 2}
    key_map = flux_controlnet_keys if header.has("double_blocks.") else same_keys
    return ComponentSpec(config, header, key_map)


def _activations(config: Config, cells: int) -> int:
    return transformer_activations(ROTARY_HEAD_WIDTH * config["num_attention_heads"], cells)


_CLIP_L = replace(CLIP_L, pooled=True)
_T5 = replace(T5_XXL, folder="text_encoder_2", context_key="joint_attention_dim")

FLUX_DEV = FamilySpec(
    name="flux",
    label="FLUX.1 dev",
    lora_markers=(
        (r"(img_in|x_embedder):128", "FLUX.1 Canny or Depth, whose input is wider"),
        (r"(double|single|single_transformer)_blocks_.*:3072", "FLUX.1 or Chroma"),
    ),
    model_module="pipelines.families.flux.model",
    detect=_detect_dev,
    lookalikes=(
        (r"^double_stream_modulation", "FLUX.2"),
        (r"token_refiner\.", "a Hunyuan model"),
        (r"^early_stream_modulations\.", "FLUX.3"),
        (r"^redux_up\.", "FLUX.1 Redux"),
        (r"^double_blocks\.0\.img_mlp\.gate_proj\.", "Ovis-Image"),
    ),
    key_map=flux_keys,
    encoders=(_CLIP_L, replace(_T5, padded_to=512)),
    vae=VaeSpec(KL_VAE, file_names=r"flux|^ae\b|z.?image", tiny_decoder="taef1"),
    latent_format=LatentFormat(channels=16, patch_size=2, scale=0.3611, shift=0.1159),
    controlnet=ControlNetSpec(read=_read_controlnet),
    activations=_activations,
    overflows_fp16=True,
    defaults=SamplingDefaults(
        steps=28, cfg_scale=1.0, sampler="euler", guidance=3.5, scheduler="simple"
    ),
    noise=FlowSchedule(math.exp(0.5), growth=(1.15 - 0.5) / (4096 - 256)),
)

FLUX_SCHNELL = replace(
    FLUX_DEV,
    name="flux_schnell",
    label="FLUX.1 schnell",
    detect=_detect_schnell,
    encoders=(_CLIP_L, replace(_T5, padded_to=256)),
    defaults=SamplingDefaults(steps=4, cfg_scale=1.0, sampler="euler", scheduler="simple"),
    noise=FlowSchedule(1.0),
)

SPECS = (FLUX_DEV, FLUX_SCHNELL)
