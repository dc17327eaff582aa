"""One picture's worth of work, with every default resolved, and its result. Plain data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width] or [height, width, channels]
Format = Literal["png", "jpeg", "webp", "mp4"]
Preset = Literal["exact", "fast"]
Rng = Literal["cuda", "cpu"]

LANCZOS, NEAREST = "lanczos", "nearest"
WHEN_CHEAP = -1  # in place of the steps between previews
LATENT_UPSCALERS = {
    "latent": "bilinear",
    "latent_bicubic": "bicubic",
    "latent_nearest": "nearest-exact",
}


@dataclass(frozen=True)
class OutputOptions:
    format: Format = "png"
    quality: int = 90
    parameters: str = ""


@dataclass(frozen=True)
class NamedFile:
    name: str
    path: Path
    fingerprint: tuple[int, int] = (
        0,
        0,
    )  # its time and size, so that a changed file is another one


@dataclass(frozen=True)
class Hires:
    width: int
    height: int
    steps: int
    strength: float
    upscaler: str
    upscaler_file: NamedFile | None = None  # unless it is the one that is always loaded


@dataclass(frozen=True)
class SkipLayers:
    """Skip-layer guidance, between two fractions of the steps."""

    scale: float
    layers: tuple[int, ...]
    start: float
    end: float


@dataclass(frozen=True)
class Lora:
    file: NamedFile
    weight: float = 1.0
    text_weight: float = 1.0


@dataclass(frozen=True)
class Control:
    file: NamedFile
    image: Pixels
    strength: float = 1.0
    start: float = 0.0  # fractions of the steps
    end: float = 1.0
    canny: tuple[int, int] | None = None  # its thresholds
    mode: int | None = None  # for a union ControlNet


@dataclass(frozen=True)
class PhotoMakerInput:
    """For PhotoMaker. The steps up to the fraction `start` see the prompt alone."""

    file: NamedFile
    photos: tuple[Pixels, ...]
    start: float


@dataclass(frozen=True)
class Canvas:
    """What a finished picture is laid onto. A box that sticks out crops the picture."""

    size: tuple[int, int]
    box: tuple[int, int, int, int]
    image: Pixels | None = None
    mask: Pixels | None = None  # of the box's size


@dataclass(frozen=True)
class CacheLimits:
    lora_bytes: int = 2**31
    controlnets: int = 3


@dataclass(frozen=True, kw_only=True)
class ImageTask:
    """txt2img, or img2img when there is an image. Image and mask have the final size."""

    prompt: str
    negative_prompt: str = ""
    width: int
    height: int
    steps: int
    cfg_scale: float
    guidance: float | None = None
    sampler: str
    scheduler: str
    eta: float | None = None
    flow_shift: float | None = None  # None is the model's own
    slg: SkipLayers | None = None
    seed: int
    clip_skip: int = 1
    rng: Rng = "cuda"
    preset: Preset = "exact"
    vae_tiling: bool = False
    hires: Hires | None = None
    image: Pixels | None = None
    mask: Pixels | None = None
    strength: float | None = None
    latent_source: Pixels | None = None  # encoded in place of the image, then stretched as a latent
    masked_start: Literal["image", "noise", "zero"] = "image"  # the latent under the mask
    canvas: Canvas | None = None
    loras: tuple[Lora, ...] = ()
    embeddings: tuple[tuple[str, NamedFile], ...] = ()  # with the words that stand for them
    controls: tuple[Control, ...] = ()
    identity: PhotoMakerInput | None = None
    decoder: NamedFile | None = None  # a tiny one, in place of the VAE's
    previewer: NamedFile | None = None
    previews: int = 0  # steps between them
    output: OutputOptions = OutputOptions()

    @property
    def final_size(self) -> tuple[int, int]:
        last = self.hires or self
        return last.width, last.height

    @property
    def output_size(self) -> tuple[int, int]:
        return self.canvas.size if self.canvas else self.final_size


@dataclass(frozen=True, kw_only=True)
class UpscaleTask:
    image: Pixels  # RGB or RGBA
    upscaler: str
    upscaler_file: NamedFile | None = None
    repeats: int
    width: int
    height: int
    canvas: Canvas | None = None
    output: OutputOptions = OutputOptions()


@dataclass(frozen=True, kw_only=True)
class VideoTask:
    image: Pixels  # of the video's size
    width: int
    height: int
    frames: int
    fps: int
    motion: int
    augmentation: float
    steps: int
    min_cfg_scale: float  # at the first frame, rising to `cfg_scale` at the last
    cfg_scale: float
    sampler: str
    eta: float | None = None
    seed: int
    rng: Rng = "cuda"
    decode_frames: int
    output: OutputOptions = OutputOptions("mp4")


Task = ImageTask | UpscaleTask | VideoTask


@dataclass(frozen=True)
class EncodedImage:
    data: bytes
    width: int
    height: int


@dataclass(frozen=True)
class Progress:
    step: int  # from 1, and on through the hires fix
    steps: int
    preview: EncodedImage | None = None
