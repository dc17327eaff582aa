"""The jobs that the faults benchmark submits, and the check of their images."""

import io
from typing import Any

import httpx
from PIL import Image

from benchmarks.reference import psnr

_SAME_IMAGE_DB = 45
_PROMPTS = ("a red circle", "a blue square", "a green triangle <lora:hollow>")


def request_for(seed: int) -> dict[str, Any]:
    """Return the body of the job with this seed."""
    prompt = _PROMPTS[seed % len(_PROMPTS)]
    return {"prompt": prompt, "width": 64, "height": 64, "steps": 2 + seed % 2, "seed": seed}


def is_correct(http: httpx.Client, seed: int, reply: httpx.Response) -> bool:
    """Return whether a job's image is the one that its request gives on an idle server."""
    if not reply.is_success:
        return False
    alone = http.post("/txt2img", json=request_for(seed), headers={"Accept": "image/png"})
    image = Image.open(io.BytesIO(reply.content))
    expected = Image.open(io.BytesIO(alone.content))
    return psnr(image, expected) >= _SAME_IMAGE_DB
