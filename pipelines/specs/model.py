"""A model as identification finds it: its parts, their configs, and where their tensors lie."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import EncoderSpec, FamilySpec, SamplingDefaults

Config = dict[str, Any]
Prediction = Literal["epsilon", "v", "flow"]
KeyMap = Literal["same", "ldm_unet", "ldm_vae", "old_vae", "wan_vae", "clip", "open_clip", "t5",
                 "llama_cpp_t5", "llama_cpp_llm", "flux", "sd3", "pixart", "z_image",
                 "old_esrgan", "esrgan", "ldm_controlnet", "flux_controlnet", "taesd",
                 "taesd_diffusers", "clip_vision", "open_clip_vision", "photomaker", "svd_unet",
                 "svd_vae"]  # fmt: skip


@dataclass(frozen=True)
class ComponentSpec:
    config: Config
    header: CheckpointIndex
    key_map: KeyMap


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str
    family: FamilySpec  # with whatever a folder's configs or a setting changed
    text_encoders: tuple[ComponentSpec, ...]  # an optional last one may be absent
    diffusion: ComponentSpec
    vae: ComponentSpec
    tokenizer: Path | None = None  # T5's or Qwen's
    part_names: tuple[tuple[str, str], ...] = ()  # of files named apart: TE, Unet or VAE, and name
    prediction: Prediction | None = None  # None until a setting, a marker or a probe decides
    zero_snr: bool = False
    trained_size: int | None = None

    @property
    def encoders(self) -> list[tuple[EncoderSpec, ComponentSpec]]:
        return list(zip(self.family.encoders, self.text_encoders, strict=False))

    @property
    def tokenizer_kind(self) -> Literal["t5", "qwen"] | None:
        """Of the one encoder that is not a CLIP, if it has such."""
        kind = self.encoders[-1][0].kind
        return None if kind in ("clip", "vision") else "t5" if kind == "t5" else "qwen"

    @property
    def compact(self) -> bool:
        """Whoever picks a quantised denoiser wants the memory, so no other part grows either."""
        return self.diffusion.header.compact

    def overflows(self, component: str) -> bool:
        """Whether its activations outgrow fp16."""
        encoders = zip(text_encoder_names(self), self.encoders, strict=True)
        large = [name for name, (spec, _) in encoders if spec.kind not in ("clip", "vision")]
        large += ["diffusion", "controlnet"] if self.family.overflows_fp16 else []
        return component in ("vae", *large)

    @property
    def inpaints(self) -> bool:
        return bool(self.diffusion.config.get("in_channels", 4) == 9)

    @property
    def guidance_width(self) -> int | None:
        """Set in latent consistency models, which take their guidance as an input."""
        return self.diffusion.config.get("time_cond_proj_dim")

    @property
    def defaults(self) -> SamplingDefaults:
        if self.guidance_width:
            return SamplingDefaults(steps=4, cfg_scale=1.0, sampler="lcm", guidance=8.0)
        return self.family.defaults

    @property
    def max_clip_skip(self) -> int:
        if not self.family.unet and self.family.clip_skip == 1:  # it reads no CLIP layer's states
            return 1
        clips = [(spec, part) for spec, part in self.encoders if spec.kind == "clip"]
        return int(min(part.config["num_hidden_layers"] + e.unused_layers for e, part in clips))

    @property
    def default_size(self) -> int:
        if self.trained_size:  # early SD 1 folders wrongly say 256
            return max(self.trained_size, 512) if self.family.unet else self.trained_size
        return 768 if self.family.probes_prediction and self.prediction == "v" else self.family.size

    @property
    def longest_side(self) -> int | None:
        """Set where the denoiser has a table of positions."""
        config = self.diffusion.config
        patches = config.get("pos_embed_max_size") or min(config.get("axes_lens", [0]))
        return self.family.size_multiple * patches or None


@dataclass(frozen=True)
class UpscalerSpec:
    name: str
    architecture: Literal["rrdb", "compact"]
    scale: int
    part: ComponentSpec


def components(model: ModelSpec, upscaler: UpscalerSpec | None) -> dict[str, ComponentSpec]:
    """Everything that can be placed, by the name that placements and `/devices` use."""
    parts = dict(zip(text_encoder_names(model), model.text_encoders, strict=True))
    parts |= {"diffusion": model.diffusion, "vae": model.vae}
    return parts | ({"upscaler": upscaler.part} if upscaler else {})


def text_encoder_names(model: ModelSpec) -> list[str]:
    if model.family.video:
        return ["clip_vision"]
    return [
        f"text_encoder_{i + 1}" if i else "text_encoder" for i in range(len(model.text_encoders))
    ]
