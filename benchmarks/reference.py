"""The `diffusers` pipelines, around networks that are already in memory."""

import math
from types import SimpleNamespace
from typing import Any

import diffusers
import numpy as np
import torch
from instant_clip_tokenizer import Tokenizer
from numpy.typing import ArrayLike
from PIL.Image import Image

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


class ClipTokenizer:
    """As much of transformers' tokenizer as the pipelines use; its vocabulary is on the hub."""

    model_max_length = 77

    def __init__(self, padding: int) -> None:
        self._encode, self._padding = Tokenizer().encode, padding
        self.added_tokens_encoder: dict[str, int] = {}

    def tokenize(self, text: str) -> list[str]:
        return text.split()

    def __call__(self, texts: str | list[str], **options: Any) -> SimpleNamespace:
        listed = [texts] if isinstance(texts, str) else texts
        rows = [[49406, *self._encode(text), 49407] + [self._padding] * 75 for text in listed]
        return SimpleNamespace(input_ids=torch.tensor([row[:77] for row in rows]))


def pipeline(family: str, built: dict[str, Any], scheduler: Any, task: str = "") -> Any:
    """`task` is empty, `Img2Img` or `Inpaint`."""
    parts = {"text_encoder": None, "scheduler": scheduler} | built
    parts["tokenizer"] = ClipTokenizer(0 if family == "sd2" else 49407)
    if family.startswith("sdxl"):
        parts |= {"tokenizer_2": ClipTokenizer(0), "add_watermarker": False}
    else:
        parts |= {
            "safety_checker": None,
            "feature_extractor": None,
            "requires_safety_checker": False,
        }
    if family == "sdxl_refiner":
        parts |= {"tokenizer": None, "requires_aesthetics_score": True}
    name = f"StableDiffusion{'XL' if family.startswith('sdxl') else ''}{task}Pipeline"
    made = getattr(diffusers, name)(**parts)
    made.set_progress_bar_config(disable=True)
    return made


def psnr(first: ArrayLike | Image, second: ArrayLike | Image) -> float:
    """In dB, between two 8-bit pictures."""
    a, b = np.asarray(first, float), np.asarray(second, float)
    if a.shape != b.shape:
        raise ValueError(f"the pictures differ in shape: {a.shape} and {b.shape}")
    error = float(np.mean((a - b) ** 2))
    return 10 * math.log10(255**2 / error) if error else math.inf
