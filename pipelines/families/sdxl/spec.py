"""The facts about SDXL and its refiner."""

from dataclasses import replace

from pipelines.configs.clip import CLIP_G, CLIP_L
from pipelines.configs.unets import read_unet, unet_traits
from pipelines.configs.vaes import KL_VAE
from pipelines.families.sd.spec import FIRST_ENCODER_PREFIXES, SD1
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec, Config
from pipelines.specs.latent_format import LatentFormat
from pipelines.specs.vae_spec import VaeSpec

_AYS = (14.6146, 6.31845, 3.76818, 2.18115, 1.34052, 0.862072,
        0.555069, 0.379854, 0.233236, 0.111419, 0.0291672)  # fmt: skip
_CLIP_L = replace(
    CLIP_L,
    prefixes=("conditioner.embedders.0.transformer.", *FIRST_ENCODER_PREFIXES),
    context_key="cross_attention_dim",
)
_CLIP_G = replace(
    CLIP_G,
    # The last two are from stable-diffusion.cpp's converter.
    prefixes=("conditioner.embedders.1.model.", "cond_stage_model.1.transformer.", "te.1."),
    context_key="cross_attention_dim",
)


def _detect_base(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    traits = unet_traits(header, stated)
    if traits and traits.size_conditioned and traits.deepest_level_attends:
        return read_unet(header, stated)
    return None


def _detect_refiner(header: CheckpointIndex, stated: Config | None) -> ComponentSpec | None:
    traits = unet_traits(header, stated)
    if traits and traits.size_conditioned and not traits.deepest_level_attends:
        return read_unet(header, stated)
    return None


SDXL = replace(
    SD1,
    name="sdxl",
    label="SDXL",
    model_module="pipelines.families.sdxl.model",
    detect=_detect_base,
    encoders=(_CLIP_L, _CLIP_G),
    vae=VaeSpec(KL_VAE, file_names=r"xl", tiny_decoder="taesdxl"),
    latent_format=LatentFormat(channels=4, scale=0.13025),
    size=1024,
    ays=_AYS,
    clip_skip=2,
    features=SD1.features | {"photomaker"},
)

SDXL_REFINER = replace(
    SDXL,
    name="sdxl_refiner",
    label="the SDXL refiner",
    model_module="pipelines.families.sdxl.refiner",
    detect=_detect_refiner,
    encoders=(replace(_CLIP_G, prefixes=("conditioner.embedders.0.model.",)),),
    features=SD1.features,
)

SPECS = (SDXL, SDXL_REFINER)
