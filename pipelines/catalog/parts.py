"""A model as identification finds it: its parts, their configs, and where their tensors lie."""

from dataclasses import dataclass
from typing import Any, Literal

from pipelines.catalog.families import Defaults, Family
from pipelines.catalog.stored import Header

Config = dict[str, Any]
Prediction = Literal["epsilon", "v"]
Naming = Literal["same", "ldm_unet", "ldm_vae", "old_vae", "clip", "open_clip", "old_esrgan",
                 "esrgan"]  # fmt: skip


@dataclass(frozen=True)
class Part:
    config: Config
    header: Header
    naming: Naming


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    family: Family
    text_encoders: tuple[Part, ...]
    diffusion: Part
    vae: Part
    vae_name: str | None = None  # of a standalone VAE
    latent_scale: float
    prediction: Prediction | None = None  # None until a setting, a marker or a probe decides
    zero_snr: bool = False
    betas: tuple[float, float] = (0.00085, 0.012)
    trained_size: int | None = None
    own_defaults: Defaults | None = None

    @property
    def inpaints(self) -> bool:
        return bool(self.diffusion.config.get("in_channels", 4) == 9)

    @property
    def guidance_width(self) -> int | None:
        """Set in latent consistency models, which take their guidance as an input."""
        return self.diffusion.config.get("time_cond_proj_dim")

    @property
    def defaults(self) -> Defaults:
        if self.guidance_width:
            return Defaults(steps=4, cfg_scale=1.0, sampler="lcm", guidance=8.0)
        return self.own_defaults or self.family.defaults

    @property
    def max_clip_skip(self) -> int:
        encoders = zip(self.text_encoders, self.family.encoders, strict=True)
        return int(min(part.config["num_hidden_layers"] + e.unused_layers for part, e in encoders))

    @property
    def default_size(self) -> int:
        if self.trained_size:
            return max(self.trained_size, 512)  # early SD 1 folders wrongly say 256
        return 768 if self.family.probes_prediction and self.prediction == "v" else self.family.size


@dataclass(frozen=True)
class Upscaler:
    name: str
    architecture: Literal["rrdb", "compact"]
    scale: int
    part: Part


def components(model: Model, upscaler: Upscaler | None) -> dict[str, Part]:
    """Everything that can be placed, by the name that placements and `/devices` use."""
    parts = dict(zip(text_encoder_names(model), model.text_encoders, strict=True))
    parts |= {"diffusion": model.diffusion, "vae": model.vae}
    return parts | ({"upscaler": upscaler.part} if upscaler else {})


def text_encoder_names(model: Model) -> list[str]:
    return [
        f"text_encoder_{i + 1}" if i else "text_encoder" for i in range(len(model.text_encoders))
    ]
