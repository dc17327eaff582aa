"""Reads the settings that A1111, and we, store in a picture."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

from pipelines.sampling.names import SAMPLERS, SCHEDULERS, sampler_and_scheduler, scheduler_name
from server.api.enlarging import native_upscaler

_PAIR = re.compile(r'(?:^|,) *(\w[\w /-]{0,60}): *("(?:\\.|[^\\"])*"|[^,]*)')
_NEGATIVE = re.compile(r"(?:^|\n)Negative prompt: ?")
_LEAST_PAIRS = 3  # in a last line that counts as settings


def stored_text(picture: Image.Image) -> str:
    if "parameters" in picture.info:
        return str(picture.info["parameters"])
    comment = None
    with suppress(Exception):  # Pillow raises many kinds on damaged EXIF
        comment = picture.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
    if isinstance(comment, str):
        return comment
    if not isinstance(comment, bytes):
        return ""
    return comment[8:].decode("utf-16-be" if comment.startswith(b"UNICODE") else "utf-8", "replace")


def _pairs(line: str) -> dict[str, str]:
    found = {}
    for key, value in _PAIR.findall(line):
        found[key] = value.strip()
        with suppress(ValueError):
            found[key] = json.loads(value) if value.startswith('"') else found[key]
    return found


def parse(text: str) -> dict[str, str]:
    """By A1111's keys, with `Prompt` and `Negative prompt`."""
    prompts, _, last = text.rstrip().rpartition("\n")
    if len(pairs := _pairs(last)) < _LEAST_PAIRS:
        prompts, pairs = text, {}
    prompt, *negative = _NEGATIVE.split(prompts, maxsplit=1)
    return {"Prompt": prompt, "Negative prompt": "".join(negative)} | pairs if text else {}


def _number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _size(text: str) -> dict[str, int]:
    return dict(zip(("width", "height"), map(int, text.split("x")), strict=True))


def _sampler(text: str) -> dict[str, str]:
    sampler, scheduler = sampler_and_scheduler(text)
    return {"sampler": sampler} | ({"scheduler": scheduler} if scheduler else {})


_Readers = dict[str, Callable[[str], dict[str, Any]]]
_FIELDS: _Readers = {
    "Prompt": lambda text: {"prompt": text},
    "Negative prompt": lambda text: {"negative_prompt": text},
    "Model": lambda text: {"model": text},
    "Steps": lambda text: {"steps": int(text)},
    "Sampler": _sampler,
    "Schedule type": lambda text: {"scheduler": scheduler_name(text)},
    "CFG scale": lambda text: {"cfg_scale": _number(text)},
    "Distilled CFG Scale": lambda text: {"guidance": _number(text)},
    "Seed": lambda text: {"seed": int(text)},
    "Size": _size,
    "Flow shift": lambda text: {"flow_shift": _number(text)},
    "Clip skip": lambda text: {"clip_skip": int(text)},
    "RNG": lambda text: {"rng": "cpu" if text.lower() == "cpu" else "cuda"},
    "Eta": lambda text: {"eta": _number(text)},
    "Preset": lambda text: {"preset": "fast"} if text == "fast" else {},
    "VAE Decoder": lambda text: {"decoder": text},
    "VAE tiling": lambda text: {"vae_tiling": text == "True"},
    "Denoising strength": lambda text: {"strength": _number(text)},
}
_HIRES: _Readers = {
    "Hires upscale": lambda text: {"scale": _number(text)},
    "Hires resize": _size,
    "Hires steps": lambda text: {"steps": int(text)},
    "Hires upscaler": lambda text: {"upscaler": native_upscaler(text)},
    "Hires strength": lambda text: {"strength": _number(text)},
}
_SKIP_LAYERS: _Readers = {
    "SLG scale": lambda text: {"scale": _number(text)},
    "Skip layers": lambda text: {"layers": list(map(int, re.findall(r"[0-9]+", text)))},
    "Skip layer start": lambda text: {"start": _number(text)},
    "Skip layer end": lambda text: {"end": _number(text)},
}


def _read(pairs: dict[str, str], readers: _Readers) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, read in readers.items():
        with suppress(KeyError, ValueError):
            fields |= read(pairs[key])
    return fields


def as_request(text: str) -> dict[str, Any]:
    """Without what we do not know, and without what would need the original's pictures."""
    pairs = parse(text)
    fields = _read(pairs, _FIELDS)
    for name, known in (("sampler", SAMPLERS), ("scheduler", SCHEDULERS)):
        if fields.get(name) not in known:
            fields.pop(name, None)
    if hires := _read(pairs, _HIRES):
        if "strength" in fields and "strength" not in hires:
            hires["strength"] = fields.pop("strength")
        fields["hires"] = hires
    if slg := _read(pairs, _SKIP_LAYERS):
        fields["slg"] = slg
    return fields
