"""The facts about Stable Video Diffusion."""

from dataclasses import replace

from pipelines.configs import unets, vaes
from pipelines.configs.clip_vision import CLIP_VISION
from pipelines.families.sd.spec import SD1
from pipelines.families.svd.keys import svd_unet_keys, svd_vae_keys
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec, Config, same_keys
from pipelines.specs.encoder_spec import EncoderSpec
from pipelines.specs.family import EdmSchedule, FamilySpec, SamplingDefaults, VideoSpec
from pipelines.specs.vae_spec import VaeArchitecture, VaeSpec

CONDITIONING_VAE = "conditioner.embedders.3.encoder."


def _detect(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    way_down = ("input_blocks.", "down_blocks.")
    if not any(name.startswith(way_down) and ".time_mixer." in name for name in header.tensors):
        return None
    is_original = header.has("input_blocks.")
    marks = unets.find_landmarks(header)
    widths, kinds = [], []
    for conv, attention in marks.levels:
        spatial_conv = conv if is_original else conv.replace(".conv2", ".spatial_res_block.conv2")
        widths.append(header.side(f"{spatial_conv}.weight"))
        kinds.append("CrossAttn" if header.has(f"{attention}.") else "")
    cross_attention = f"{marks.middle_attention}.transformer_blocks.0.attn2"
    config = {
        "in_channels": 8,  # the noisy latent, and the image's
        "block_out_channels": widths,
        "layers_per_block": marks.layers_per_level,
        "down_block_types": [f"{kind}DownBlockSpatioTemporal" for kind in kinds],
        "up_block_types": [f"{kind}UpBlockSpatioTemporal" for kind in reversed(kinds)],
        "cross_attention_dim": header.side(f"{cross_attention}.to_k.weight", 1),
        "num_attention_heads": [max(1, width // unets.HEAD_WIDTH) for width in widths],
    }
    key_map = svd_unet_keys if is_original else same_keys
    return ComponentSpec(config | (stated or {}), header, key_map)


def with_conditioning_encoder(header: CheckpointIndex) -> CheckpointIndex:
    """Pair a checkpoint's decoder with the encoder of its second VAE, which sampling uses."""
    if not header.has(CONDITIONING_VAE):
        return header
    encoder = header.under(CONDITIONING_VAE).without(r"decoder\.|post_quant_conv\.")
    decoder = header.under("first_stage_model.").without(r"(?!decoder\.)")
    return replace(decoder, tensors=decoder.tensors | encoder.tensors)


def _read_vae(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    header = vaes.vae_tensors(with_conditioning_encoder(header))
    if not vaes.has_temporal_decoder(header):
        return None
    part = vaes.read_kl_vae(header, stated)
    key_map = svd_vae_keys if part.key_map is vaes.ldm_vae_keys else part.key_map
    return replace(part, key_map=key_map)


SVD = FamilySpec(
    name="svd",
    label="Stable Video Diffusion",
    model_module="pipelines.families.svd.model",
    detect=_detect,
    reads_folder_configs=False,  # its scheduler's config holds betas that it never uses
    checkpoint_prefixes=(CONDITIONING_VAE,),
    encoders=(
        EncoderSpec(
            slot="clip_vision",
            architecture=CLIP_VISION,
            context_key="cross_attention_dim",
            folder="image_encoder",
            prefixes=("conditioner.embedders.0.open_clip.model.",),
        ),
    ),
    vae=VaeSpec(VaeArchitecture(kind="temporal_kl", read=_read_vae, shape=vaes.kl_vae_shape)),
    latent_format=replace(SD1.latent_format, frame_axis=1),
    activations=unets.unet_activations,
    size=768,  # the area of 1024x576
    defaults=SamplingDefaults(steps=25, cfg_scale=3.0, sampler="euler"),
    noise=EdmSchedule(sigma_min=0.002, sigma_max=700.0),
    prediction="v",
    tasks=frozenset({"img2vid"}),
    video=VideoSpec(width=1024, height=576, frames=25, fps=7),
    features=frozenset({"motion"}),
)

SPECS = (SVD,)
