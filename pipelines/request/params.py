"""The requests and replies of the native API. Limits that are settings are checked at admission."""

import base64
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
    model_validator,
)

from pipelines.sampling.names import SAMPLERS, SCHEDULERS, sampler_name, scheduler_name
from pipelines.tasks import Preset, Rng

MAX_PROMPT_CHARACTERS = 50_000


def _from_base64(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    text = "".join(re.sub(r"^\s*data:[^,]*,", "", given).split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ValueError("must be a picture in base64, or a file sent as multipart") from None


def _spelt(normalize: Any) -> BeforeValidator:
    return BeforeValidator(lambda given: normalize(given) if isinstance(given, str) else given)


if TYPE_CHECKING:
    SamplerName = str
    SchedulerName = str
else:
    SamplerName = Annotated[Literal[*SAMPLERS], _spelt(sampler_name)]
    SchedulerName = Annotated[Literal[*SCHEDULERS], _spelt(scheduler_name)]

Upload = Annotated[
    bytes,
    BeforeValidator(_from_base64),
    PlainSerializer(lambda data: base64.b64encode(data).decode()),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]
Side = Annotated[int, Field(ge=8, multiple_of=8)]
Threshold = Annotated[int, Field(ge=0, le=2040)]
Seed = Annotated[int, Field(ge=-1, le=2**63 - 1)]
Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
FormatName = Annotated[
    Literal["png", "jpeg", "webp"], _spelt(lambda name: name.lower().replace("jpg", "jpeg"))
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}


class HiresOptions(Body):
    """A second pass at a larger size."""

    scale: float | None = Field(None, ge=1, le=16, description="Default 2. Not with a size.")
    width: Side | None = Field(None, description="One side alone keeps the shape.")
    height: Side | None = None
    steps: int | None = Field(None, ge=1, description="Default: as in the first pass.")
    strength: float = Field(0.7, ge=0.01, le=1)
    upscaler: str = Field(
        "latent",
        description="latent, latent_bicubic, latent_nearest, or an upscaler's name.",
    )


class SkipLayerOptions(Body):
    """Skip-layer guidance, for SD3: steers away from a pass that leaves some layers out."""

    scale: float = Field(2.8, ge=0, le=100)
    layers: list[Annotated[int, Field(ge=0)]] = Field([7, 8, 9], min_length=1, max_length=64)
    start: float = Field(0.01, ge=0, le=1, description="As a fraction of the steps.")
    end: float = Field(0.2, ge=0, le=1)


class LoraOptions(Body):
    name: str = Field(description="As GET /adapters lists it.")
    weight: float = Field(1, ge=-100, le=100)
    text_weight: float | None = Field(None, ge=-100, le=100, description="Default: the weight.")


class ControlOptions(Body):
    name: str | None = Field(None, description="Default: the only one.")
    image: Upload | None = Field(None, description="Default: control_image, else img2img's image.")
    preprocessor: Literal["none", "canny"] = "none"
    thresholds: tuple[Threshold, Threshold] = Field((100, 200), description="For Canny.")
    strength: float = Field(1, ge=0, le=10)
    start: float = Field(0, ge=0, le=1, description="As a fraction of the steps.")
    end: float = Field(1, ge=0, le=1)
    mode: int | None = Field(None, ge=0, description="For a union ControlNet.")


class PhotoMakerOptions(Body):
    name: str | None = Field(None, description="Default: the only one.")
    start: float = Field(0.2, ge=0, le=1, description="Steps up to here see the prompt alone.")


def _switch(given: Any) -> Any:
    return ({} if given else None) if isinstance(given, bool) else given


class PictureRequest(Body):
    format: FormatName | None = Field(None, description="Default: what Accept names, else png.")
    quality: int = Field(90, ge=1, le=100, description="For JPEG and WebP.")


class Txt2Img(PictureRequest):
    prompt: Prompt = Field(description="With A1111's weights and BREAK.")
    negative_prompt: Prompt = ""
    model: str | None = Field(None, description="As GET /models lists it.")
    width: Side | None = Field(None, description="Default: the model's.")
    height: Side | None = None
    steps: int | None = Field(None, ge=1, description="Default: the model's, usually 20.")
    cfg_scale: float | None = Field(None, ge=0, le=100, description="Usually 7; 1 is no guidance.")
    guidance: float | None = Field(None, ge=0, le=100, description="For models with it distilled.")
    sampler: SamplerName | None = Field(None, description="Default: the model's, usually euler_a.")
    scheduler: SchedulerName | None = Field(None, description="Default: the model's or sampler's.")
    eta: float | None = Field(None, ge=0, le=1, description="How much noise the sampler adds.")
    flow_shift: float | None = Field(None, ge=0.1, le=100, description="Default: the model's.")
    slg: Annotated[SkipLayerOptions | None, BeforeValidator(_switch)] = None
    seed: Seed = Field(-1, description="-1 is random. Image i uses seed + i.")
    count: int = Field(1, ge=1)
    clip_skip: int | None = Field(None, ge=1, description="The CLIP layer, counted from the end.")
    rng: Rng = Field("cuda", description="Whose noise to reproduce. Both work on any device.")
    preset: Preset = Field("exact", description="fast skips over half of the network's passes.")
    vae_tiling: bool = False
    hires: Annotated[HiresOptions | None, BeforeValidator(_switch)] = None
    loras: list[LoraOptions] = Field([], description="Or as <lora:name:0.8> in the prompt.")
    controlnets: list[ControlOptions] = []
    control_image: Upload | None = Field(None, description="For ControlNets without their own.")
    photos: list[Upload] = Field([], max_length=16, description="Of one person, for PhotoMaker.")
    photomaker: PhotoMakerOptions | None = None
    decoder: str = Field("vae", description="vae, tiny, or a tiny decoder's name.")
    previews: Annotated[int, Field(ge=0)] | Literal["auto"] = Field(
        0, description="Steps between previews, in an event stream; auto is as often as is cheap."
    )


class Img2Img(Txt2Img):
    prompt: Prompt = Field("", description="With A1111's weights and BREAK.")
    image: Upload
    mask: Upload | None = Field(None, description="White is repainted.")
    strength: float | None = Field(None, ge=0, le=1, description="Usually 0.75.")


class Upscale(PictureRequest):
    image: Upload
    upscaler: str | None = Field(None, description="As GET /adapters lists it.")
    repeats: int = Field(1, ge=1, le=8)
    scale: float | None = Field(
        None, gt=0, le=16, description="Of each repeat. Default: the model's, or 4 for Lanczos."
    )


class Img2Vid(Body):
    image: Upload
    model: str | None = Field(None, description="As GET /models lists it.")
    width: Annotated[Side, Field(ge=64)] | None = Field(
        None, description="Default: 1024, or 576 upright."
    )
    height: Annotated[Side, Field(ge=64)] | None = None
    frames: int | None = Field(None, ge=2, description="Default: the model's, else 25.")
    fps: int = Field(7, ge=1, le=60)
    motion: int = Field(127, ge=0, le=1023, description="The motion bucket: more moves more.")
    augmentation: float = Field(
        0.02, ge=0, le=10, description="Noise that is added to the picture."
    )
    steps: int | None = Field(None, ge=1, description="Default 25.")
    min_cfg_scale: float = Field(1, ge=0, le=100, description="At the first frame.")
    cfg_scale: float | None = Field(None, ge=0, le=100, description="At the last. Default 3.")
    sampler: SamplerName = "euler"
    seed: Seed = -1
    rng: Rng = "cuda"
    decode_frames: int = Field(8, ge=1, description="How many are decoded together.")
    format: Annotated[Literal["mp4", "webp"], _spelt(str.lower)] | None = None
    quality: int = Field(90, ge=1, le=100)


MediaRequest = Txt2Img | Upscale | Img2Vid
