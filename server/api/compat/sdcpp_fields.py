"""stable-diffusion.cpp's request, as native fields."""

import json
from typing import Any

from pydantic import Field

from pipelines.errors import BadInputError
from pipelines.request.validation import validate
from server.api.compat.common import Fields, Lenient
from server.api.enlarging import native_upscaler

_MOST_EXTRA_CHARACTERS = 50_000
_UNSET = ("", "default")
NAMES = {
    "image": "init_image",
    "mask": "mask_image",
    "count": "batch_count",
    "loras": "lora",
    "format": "output_format",
    "quality": "output_compression",
    "sampler": "sample_params.sample_method",
    "scheduler": "sample_params.scheduler",
    "steps": "sample_params.sample_steps",
    "cfg_scale": "sample_params.guidance.txt_cfg",
    "hires.strength": "hires.denoising_strength",
}


class Lora(Lenient):
    path: str
    multiplier: float = 1
    is_high_noise: bool = False


class _SkipLayers(Lenient):
    scale: float = 0
    layers: list[int] | None = None
    layer_start: float | None = None
    layer_end: float | None = None


class _Guidance(Lenient):
    txt_cfg: float | None = None
    distilled_guidance: float | None = None
    slg: _SkipLayers = Field(default_factory=_SkipLayers)


class _Sampling(Lenient):
    sample_method: str = ""
    scheduler: str = ""
    sample_steps: int | None = None
    eta: float | None = None
    flow_shift: float | None = None
    guidance: _Guidance = Field(default_factory=_Guidance)


class _Hires(Lenient):
    enabled: bool = False
    upscaler: str = "Latent"
    scale: float | None = None
    target_width: int = 0
    target_height: int = 0
    steps: int = 0
    denoising_strength: float | None = None


class _Tiling(Lenient):
    enabled: bool | None = None


class Generation(Lenient):
    model: str | None = None
    prompt: str | None = None
    negative_prompt: str | None = None
    clip_skip: int = -1
    width: int = -1
    height: int = -1
    strength: float | None = None
    seed: int | None = None
    batch_count: int | None = None
    init_image: str = ""
    mask_image: str = ""
    control_image: str = ""
    control_strength: float = 0.9
    lora: list[Lora] | None = None
    embed_image_metadata: bool = True
    output_format: str | None = None
    output_compression: int | None = None
    sample_params: _Sampling = Field(default_factory=_Sampling)
    hires: _Hires = Field(default_factory=_Hires)
    vae_tiling_params: _Tiling = Field(default_factory=_Tiling)


def loras(given: list[Lora] | None) -> list[Fields] | None:
    if any(each.is_high_noise for each in given or ()):
        raise BadInputError("lora.is_high_noise", "is for Wan, which is not supported")
    return [{"name": each.path, "weight": each.multiplier} for each in given or ()] or None


def _hires(given: _Hires) -> Fields:
    given.refuse_changed({"custom_sigmas": ()}, "hires.")
    size = {"width": given.target_width or None, "height": given.target_height or None}
    return (size if any(size.values()) else {"scale": given.scale}) | {
        "steps": given.steps or None,
        "strength": given.denoising_strength,
        "upscaler": native_upscaler(given.upscaler),
    }


def native_fields(body: Generation) -> Fields:
    """Only those that it sets."""
    sampling, guidance = body.sample_params, body.sample_params.guidance
    body.refuse_changed({"ref_images": (), "cache_mode": ("disabled",), "ip_adapter_image": ()})
    sampling.refuse_changed({"custom_sigmas": (), "shifted_timestep": (0,)}, "sample_params.")
    slg = guidance.slg
    skipping = {
        "scale": slg.scale,
        "layers": slg.layers,
        "start": slg.layer_start,
        "end": slg.layer_end,
    }
    fields = {
        "prompt": body.prompt,
        "negative_prompt": body.negative_prompt,
        **{
            name: value
            for name in ("clip_skip", "width", "height")
            if (value := getattr(body, name)) > 0
        },
        "seed": body.seed and max(-1, body.seed),
        "count": body.batch_count,
        "loras": loras(body.lora),
        "format": body.output_format,
        "quality": None if body.output_compression is None else max(1, body.output_compression),
        "sampler": None if sampling.sample_method in _UNSET else sampling.sample_method,
        "scheduler": None if sampling.scheduler in _UNSET else sampling.scheduler,
        "steps": sampling.sample_steps,
        "eta": sampling.eta,
        "flow_shift": sampling.flow_shift or None,
        "cfg_scale": guidance.txt_cfg,
        "guidance": guidance.distilled_guidance,
        "slg": skipping if slg.scale else None,
        "hires": _hires(body.hires) if body.hires.enabled else None,
        "vae_tiling": body.vae_tiling_params.enabled,
    }
    if body.mask_image and not body.init_image:
        raise BadInputError("mask_image", "needs an init_image")
    if body.init_image:
        fields |= {
            "image": body.init_image,
            "mask": body.mask_image or None,
            "strength": body.strength,
        }
    if body.control_image:
        fields |= {
            "control_image": body.control_image,
            "controlnets": [{"strength": body.control_strength}],
        }
    return {name: value for name, value in fields.items() if value is not None}


def prompt_fields(prompt: str) -> Fields:
    """The prompt, and the settings that its compatibility APIs take inside one."""
    before, _, rest = prompt.partition("<sd_cpp_extra_args>")
    inside, closed, after = rest.partition("</sd_cpp_extra_args>")
    if not closed:
        return {"prompt": prompt}
    try:
        given: Any = json.loads(inside if len(inside) <= _MOST_EXTRA_CHARACTERS else "")
    except (ValueError, RecursionError) as error:
        raise BadInputError(
            "prompt", "its sd_cpp_extra_args must be a short JSON object"
        ) from error
    if (body := validate(Generation, given)).model:
        raise BadInputError("prompt", "its sd_cpp_extra_args must not name a model")
    return native_fields(body) | {"prompt": before + after}
