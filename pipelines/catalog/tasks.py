"""One picture's worth of work, with every default resolved, and its result. Plain data."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width] or [height, width, channels]
Format = Literal["png", "jpeg", "webp"]
Rng = Literal["cuda", "cpu"]

LANCZOS = "lanczos"
LATENT_UPSCALERS = {
    "latent": "bilinear",
    "latent_bicubic": "bicubic",
    "latent_nearest": "nearest-exact",
}


@dataclass(frozen=True)
class Output:
    format: Format = "png"
    quality: int = 90
    parameters: str = ""


@dataclass(frozen=True)
class Hires:
    width: int
    height: int
    steps: int
    strength: float
    upscaler: str


@dataclass(frozen=True)
class SkipLayers:
    """Skip-layer guidance, between two fractions of the steps."""

    scale: float
    layers: tuple[int, ...]
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Drawing:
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
    vae_tiling: bool = False
    hires: Hires | None = None
    image: Pixels | None = None
    mask: Pixels | None = None
    strength: float | None = None
    output: Output = Output()

    @property
    def final_size(self) -> tuple[int, int]:
        last = self.hires or self
        return last.width, last.height


@dataclass(frozen=True, kw_only=True)
class Upscaling:
    image: Pixels  # RGB or RGBA
    upscaler: str
    repeats: int
    width: int
    height: int
    output: Output = Output()


Task = Drawing | Upscaling


@dataclass(frozen=True)
class Picture:
    data: bytes
    width: int
    height: int
