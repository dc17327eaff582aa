"""The families that latentd serves."""

import math
from dataclasses import replace

from pipelines.specs.family import (
    BetaSchedule,
    EncoderSpec,
    FamilySpec,
    FlowSchedule,
    SamplingDefaults,
)

_SD_AYS = (14.6146, 6.47458, 3.86367, 2.69462, 1.88419, 1.39438,
           0.964258, 0.652369, 0.397746, 0.151523, 0.0291672)  # fmt: skip

_SDXL_AYS = (14.6146, 6.31845, 3.76818, 2.18115, 1.34052, 0.862072,
             0.555069, 0.379854, 0.233236, 0.111419, 0.0291672)  # fmt: skip

_FIRST, _SECOND = "conditioner.embedders.0.", "conditioner.embedders.1."

# stable-diffusion.cpp's converter renames encoders to these, or uses "te." for a folder's.
_ONLY, _OTHER = "cond_stage_model.transformer.", "cond_stage_model.1.transformer."

_CLIP_G = EncoderSpec(
    slot="clip_g", folder="text_encoder_2", open_clip=True, pooled=True, projected=True
)

_T5 = EncoderSpec(slot="t5xxl", kind="t5")

_SD1 = FamilySpec(
    name="sd1",
    model_module="pipelines.families.sd.model",
    label="SD 1.x",
    encoders=(EncoderSpec(slot="clip_l", prefixes=(_ONLY, "te.")),),
    size=512,
    size_multiple=8,
    ays=_SD_AYS,
    latent_channels=4,
    latent_scale=0.18215,
    key_map="ldm_unet",
    unet=True,
    heads=8,
)

_SD2 = replace(
    _SD1,
    name="sd2",
    label="SD 2.x",
    encoders=(
        EncoderSpec(
            slot="clip_l",
            prefixes=("cond_stage_model.model.", f"{_FIRST}model.", _ONLY, "te."),
            open_clip=True,
            unused_layers=1,
            used_layers=23,
        ),
    ),
    clip_skip=2,
    heads=None,
    probes_prediction=True,
)

_SDXL = replace(
    _SD1,
    name="sdxl",
    model_module="pipelines.families.sdxl.model",
    label="SDXL",
    encoders=(
        EncoderSpec(slot="clip_l", prefixes=(f"{_FIRST}transformer.", _ONLY, "te.")),
        replace(_CLIP_G, prefixes=(f"{_SECOND}model.", _OTHER, "te.1.")),
    ),
    size=1024,
    ays=_SDXL_AYS,
    clip_skip=2,
    latent_scale=0.13025,
    heads=None,
    size_conditioned=True,
)

_SDXL_REFINER = replace(
    _SDXL,
    name="sdxl_refiner",
    model_module="pipelines.families.sdxl.refiner",
    label="the SDXL refiner",
    encoders=(replace(_CLIP_G, prefixes=(f"{_FIRST}model.",)),),
)

_SD3 = FamilySpec(
    name="sd3",
    model_module="pipelines.families.sd3.model",
    label="SD3",
    key_map="sd3",
    encoders=(
        EncoderSpec(slot="clip_l", pooled=True, projected=True),
        _CLIP_G,
        replace(_T5, folder="text_encoder_3", optional=True, padded_to=256),
    ),
    defaults=SamplingDefaults(28, 4.5, "euler", scheduler="simple"),
    noise=FlowSchedule(3.0),
    clip_skip=2,
    latent_scale=1.5305,
    latent_shift=0.0609,
    masks_text=False,
    skips_layers=True,
)

_FLUX = FamilySpec(
    name="flux",
    model_module="pipelines.families.flux.model",
    label="FLUX.1 dev",
    key_map="flux",
    encoders=(
        EncoderSpec(slot="clip_l", pooled=True),
        replace(_T5, folder="text_encoder_2", padded_to=512),
    ),
    defaults=SamplingDefaults(28, 1.0, "euler", guidance=3.5, scheduler="simple"),
    noise=FlowSchedule(math.exp(0.5), (1.15 - 0.5) / (4096 - 256)),
    latent_scale=0.3611,
    latent_shift=0.1159,
    overflows_fp16=True,
    masks_text=False,
)

_FLUX_SCHNELL = replace(
    _FLUX,
    name="flux_schnell",
    label="FLUX.1 schnell",
    encoders=(_FLUX.encoders[0], replace(_FLUX.encoders[1], padded_to=256)),
    defaults=SamplingDefaults(4, 1.0, "euler", scheduler="simple"),
    noise=FlowSchedule(1.0),
)

_CHROMA = replace(
    _FLUX,
    name="chroma",
    model_module="pipelines.families.chroma.model",
    label="Chroma",
    encoders=(replace(_T5, padded_to=512, masked=True, kept_padding=1),),
    defaults=SamplingDefaults(28, 4.0, "euler", scheduler="simple"),
    masks_text=True,
)

_PIXART = FamilySpec(
    name="pixart",
    model_module="pipelines.families.pixart.model",
    label="PixArt-Sigma",
    key_map="pixart",
    encoders=(replace(_T5, masked=True, kept_padding=0),),
    defaults=SamplingDefaults(20, 4.5, "dpm++2m", scheduler="sgm_uniform"),
    noise=BetaSchedule(0.0001, 0.02, root=1),
    latent_channels=4,
    latent_scale=_SDXL.latent_scale,
)

_PIXART_ALPHA = replace(
    _PIXART, name="pixart_alpha", label="PixArt-alpha", latent_scale=_SD1.latent_scale
)

_QWEN_IMAGE = FamilySpec(
    name="qwen_image",
    model_module="pipelines.families.qwen_image.model",
    label="Qwen-Image",
    encoders=(EncoderSpec(slot="llm", kind="qwen2"),),
    size=1328,
    defaults=SamplingDefaults(30, 4.0, "euler", scheduler="simple"),
    noise=FlowSchedule(math.exp(0.5), (0.9 - 0.5) / (8192 - 256), last_sigma=0.02),
    video_vae=True,
    overflows_fp16=True,
    keeps_guided_length=True,
)

_Z_IMAGE = replace(
    _FLUX,
    name="z_image",
    model_module="pipelines.families.z_image.model",
    label="Z-Image",
    key_map="z_image",
    encoders=(EncoderSpec(slot="llm", kind="qwen3", unused_layers=1),),
    defaults=SamplingDefaults(
        8, 1.0, "euler", scheduler="simple"
    ),  # Turbo's: the base model looks alike
    noise=FlowSchedule(3.0),
    masks_text=True,
)

_SVD = FamilySpec(
    name="svd",
    model_module="pipelines.families.svd.model",
    label="Stable Video Diffusion",
    encoders=(
        EncoderSpec(
            slot="clip_vision",
            kind="vision",
            folder="image_encoder",
            prefixes=(f"{_FIRST}open_clip.model.",),
        ),
    ),
    size=768,  # the area of 1024x576
    size_multiple=8,
    defaults=SamplingDefaults(25, 3.0, "euler"),
    latent_channels=4,
    latent_scale=_SD1.latent_scale,
    video=True,
    masks_text=False,
)

FAMILIES = {
    family.name: family
    for family in (_SD1, _SD2, _SDXL, _SDXL_REFINER, _SD3, _FLUX, _FLUX_SCHNELL, _CHROMA, _PIXART,
                   _PIXART_ALPHA, _QWEN_IMAGE, _Z_IMAGE, _SVD)
}  # fmt: skip
