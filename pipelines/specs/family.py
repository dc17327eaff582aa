"""Each family's facts. Its conditioning is the module of the same name in `pipelines.families`."""

import math
from dataclasses import dataclass
from typing import Literal

from pipelines.specs.latent_format import LatentFormat

Slot = Literal["clip_l", "clip_g", "t5xxl", "llm", "clip_vision"]  # the setting that takes its file
EncoderKind = Literal["clip", "t5", "qwen2", "qwen3", "vision"]


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    slot: Slot
    kind: EncoderKind = "clip"
    folder: str = "text_encoder"  # where a diffusers folder keeps it
    prefixes: tuple[str, ...] = ()  # where single files do, besides under its slot's name
    optional: bool = False

    open_clip: bool = False  # OpenCLIP's activation and padding
    pooled: bool = False  # it supplies a pooled vector,
    projected: bool = False  # through its projection
    unused_layers: int = 0  # final layers that the model never runs, and some files leave out
    used_layers: int | None = None  # set with the above, for a CLIP

    padded_to: int = 0  # T5: the tokens that a prompt is padded to
    masked: bool = False  # T5: it does not attend to that padding
    kept_padding: int | None = None  # T5: the padding that the denoiser sees; None is all of it

    @property
    def all_prefixes(self) -> tuple[str, ...]:
        comfy = {"qwen2": "qwen25_7b", "qwen3": "qwen3_4b"}.get(self.kind, self.slot)
        spellings = (f"{comfy}.transformer.", f"{self.slot}.transformer.", f"{self.slot}.")
        return *self.prefixes, *(f"text_encoders.{each}" for each in spellings)


@dataclass(frozen=True)
class SamplingDefaults:
    steps: int = 20
    cfg_scale: float = 7.0
    sampler: str = "euler_a"
    guidance: float | None = None  # None where the model has no such input
    scheduler: str | None = None  # None leaves it to the sampler


@dataclass(frozen=True)
class FlowSchedule:
    """How far a rectified flow's schedule leans towards noise (Esser et al. 2024, 5.3.2)."""

    shift: float  # at 256 patches
    growth: float = 0.0  # of its logarithm, with each further patch
    last_sigma: float | None = None  # the `simple` schedule is stretched to end here

    def shift_at(self, patches: int) -> float:
        # Beyond 2048x2048 the straight line would crowd every step into pure noise.
        return self.shift * math.exp(self.growth * (min(patches, 128**2) - 256))


@dataclass(frozen=True)
class BetaSchedule:
    start: float = 0.00085
    end: float = 0.012
    root: int = 2  # they are evenly spaced in this root


@dataclass(frozen=True, kw_only=True)
class FamilySpec:
    name: str
    label: str
    model_module: str  # its torch code, which only a worker imports
    encoders: tuple[EncoderSpec, ...]
    size: int = 1024
    size_multiple: int = 16
    defaults: SamplingDefaults = SamplingDefaults()
    noise: BetaSchedule | FlowSchedule = BetaSchedule()
    ays: tuple[float, ...] = ()  # Align Your Steps (Sabour et al. 2024): the sigmas for ten steps
    clip_skip: int = 1  # the layer it was trained on, counted from the end

    latent_channels: int = 16
    latent_scale: float = 1.0
    latent_shift: float = 0.0
    video_vae: bool = False  # Wan 2.1's architecture

    key_map: Literal["same", "ldm_unet", "flux", "sd3", "pixart", "z_image"] = "same"  # its maker's
    unet: bool = False
    video: bool = False  # it turns a picture into frames
    overflows_fp16: bool = False  # the denoiser's activations outgrow fp16
    masks_text: bool = True  # so prompts of different lengths can share a pass
    skips_layers: bool = False  # it can do skip-layer guidance
    keeps_guided_length: bool = False  # guidance may turn a patch's prediction, not lengthen it
    heads: int | None = None  # per attention layer of a UNet; None means one per 64 channels
    size_conditioned: bool = False
    probes_prediction: bool = False  # its epsilon and velocity files look alike

    @property
    def latent_format(self) -> LatentFormat:
        return LatentFormat(
            channels=self.latent_channels,
            patch_size=self.size_multiple // 8,
            scale=self.latent_scale,
            shift=self.latent_shift,
        )
