"""The facts about Toy, which has 16x latents, two denoisers, and makes images and videos."""

from dataclasses import replace

from pipelines.configs.clip import CLIP_L
from pipelines.specs.component import ComponentSpec, same_keys
from pipelines.specs.family import (
    DenoiserSlot,
    FamilySpec,
    FlowSchedule,
    SamplingDefaults,
    VideoSpec,
)
from pipelines.specs.latent_format import LatentFormat
from pipelines.specs.vae_spec import VaeArchitecture, VaeShape, VaeSpec

LATENT_FORMAT = LatentFormat(channels=3, spatial_factor=16, temporal_factor=4, scale=2, shift=0.1)


def detect(header, stated):
    if "to_color.weight" not in header:
        return None
    return ComponentSpec({"text_width": header.side("to_color.weight", 1)}, header, same_keys)


def read_vae(header, stated):
    return ComponentSpec({}, header, same_keys) if "toy_gain" in header else None


def vae_shape(config):
    return VaeShape(channels=3, spatial_factor=16, width=3)


def activations(config, cells):
    return 16 * cells


TOY = FamilySpec(
    name="toy",
    label="Toy",
    model_module="pipelines.families.toy.model",
    detect=detect,
    encoders=(replace(CLIP_L, context_key="text_width"),),
    extra_denoisers=(DenoiserSlot(slot="low_noise_model", folder="transformer_2", boundary=0.6),),
    vae=VaeSpec(VaeArchitecture(kind="toy", read=read_vae, shape=vae_shape)),
    latent_format=LATENT_FORMAT,
    activations=activations,
    size=64,
    defaults=SamplingDefaults(steps=4, cfg_scale=2.0, sampler="euler", scheduler="simple"),
    noise=FlowSchedule(shift=1.0),
    tasks=frozenset({"image", "img2vid"}),
    video=VideoSpec(width=64, height=32, frames=9, fps=8),
)

SPECS = (TOY,)
