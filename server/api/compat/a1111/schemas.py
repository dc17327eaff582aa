"""A1111's requests. What a client leaves out is the model's default, not A1111's."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from pipelines.request.params import Upload
from server.api.compat.common import Lenient
from server.api.compat.sdcpp_fields import Lora


def _seed(given: Any) -> int:
    """Whatever is not a number means a random one."""
    try:
        return max(-1, int(given))
    except (ValueError, TypeError, OverflowError):
        return -1


def _whole(given: Any) -> Any:
    return int(given) if isinstance(given, str) and given.isdecimal() and len(given) < 3 else given


def _picture(given: Any) -> Any:
    return (given.get("image") if isinstance(given, dict) else given) or None


Side = Annotated[int, Field(ge=0, le=2**16)]
MaybeUpload = Annotated[Upload | None, BeforeValidator(_picture)]
Choice = Annotated[Literal[0, 1, 2, 3], BeforeValidator(_whole)]


class Overrides(Lenient):
    sd_model_checkpoint: str | None = None
    sd_vae: str | None = None
    CLIP_stop_at_last_layers: int | None = None
    randn_source: Literal["GPU", "NV", "CPU"] | None = None


class Script(Lenient):
    args: list[Any] = Field([])


class Txt2Img(Lenient):
    prompt: str = ""
    negative_prompt: str | None = None
    model: str | None = None
    seed: Annotated[int, BeforeValidator(_seed)] = -1
    sampler_name: str = ""
    sampler_index: str = ""
    scheduler: str = ""
    batch_size: int = Field(1, ge=1, le=2**16)
    n_iter: int = Field(1, ge=1, le=2**16)
    steps: int = 0
    cfg_scale: float | None = None
    distilled_cfg_scale: float | None = None
    width: Side = 0
    height: Side = 0
    eta: float | None = None
    clip_skip: int = 0
    denoising_strength: float | None = None
    lora: list[Lora] | None = None
    override_settings: Overrides = Field(default_factory=Overrides)
    override_settings_restore_afterwards: bool = True
    alwayson_scripts: dict[str, Script] = Field({})
    send_images: bool = True

    enable_hr: bool = False
    hr_scale: float = Field(2, le=16)
    hr_upscaler: str = "Latent"
    hr_second_pass_steps: int = Field(
        0, validation_alias=AliasChoices("hr_second_pass_steps", "hr_steps")
    )
    hr_resize_x: Side = 0
    hr_resize_y: Side = 0


class Img2Img(Txt2Img):
    init_images: list[Upload] = Field(min_length=1, exclude=True)
    mask: MaybeUpload = Field(None, exclude=True)
    resize_mode: Choice = 0
    mask_blur: float = Field(4, ge=0, le=256)
    mask_blur_x: float | None = Field(None, ge=0, le=256)
    mask_blur_y: float | None = Field(None, ge=0, le=256)
    inpainting_fill: Choice = 0
    inpaint_full_res: bool = True
    inpaint_full_res_padding: Side = 0
    inpainting_mask_invert: bool = False


class ControlUnit(Lenient):
    enabled: bool = True
    image: MaybeUpload = None
    input_image: MaybeUpload = None
    module: str = "none"
    model: str = "None"
    weight: float = 1
    resize_mode: Annotated[int | str, BeforeValidator(_whole)] = 1
    threshold_a: float = -1
    threshold_b: float = -1
    guidance_start: float = 0
    guidance_end: float = 1


class Extras(Lenient):
    upscaler_1: str = "None"
    resize_mode: Annotated[Literal[0, 1], BeforeValidator(_whole)] = 0
    upscaling_resize: float = Field(2, gt=0, le=16)
    upscaling_resize_w: Side = 512
    upscaling_resize_h: Side = 512
    upscaling_crop: bool = True


class ExtrasOfOne(Extras):
    image: Upload


class _Named(Lenient):
    data: Upload


class ExtrasOfMany(Extras):
    imageList: list[_Named] = Field(min_length=1)


class PngInfo(Lenient):
    image: Upload
