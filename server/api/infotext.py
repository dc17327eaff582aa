"""A picture's settings, as the text that A1111 stores and many programs read."""

import json

from pipelines.catalog.parts import Model
from pipelines.catalog.samplers import SAMPLERS, SCHEDULERS
from pipelines.catalog.tasks import Drawing
from server import VERSION

_UPSCALER_LABELS = {
    "latent": "Latent",
    "latent_bicubic": "Latent (bicubic)",
    "latent_nearest": "Latent (nearest-exact)",
    "lanczos": "Lanczos",
}


def _quoted(value: object) -> str:
    text = str(value).encode(errors="replace").decode()  # a file's name need not be UTF-8
    return json.dumps(text, ensure_ascii=False) if any(mark in text for mark in ",:\n") else text


def infotext(task: Drawing, model: Model) -> str:
    hires, sampler = task.hires, SAMPLERS[task.sampler]
    pairs = {
        "Steps": task.steps,
        "Sampler": sampler.label,
        "Schedule type": SCHEDULERS[task.scheduler],
        "CFG scale": f"{task.cfg_scale:.15g}",
        "Distilled CFG Scale": task.guidance,
        "Seed": task.seed,
        "Size": f"{task.width}x{task.height}",
        "Model": model.name,
        "Flow shift": task.flow_shift,
        "Denoising strength": hires.strength if hires and task.image is None else task.strength,
        "Clip skip": task.clip_skip if task.clip_skip > 1 else None,
        "RNG": "NV" if task.rng == "cuda" else "CPU",
        "Eta": None if task.eta == sampler.eta else task.eta,
    }
    if hires:
        pairs |= {
            "Hires resize": f"{hires.width}x{hires.height}",
            "Hires steps": hires.steps,
            "Hires upscaler": _UPSCALER_LABELS.get(hires.upscaler, hires.upscaler),
            "Hires strength": None if task.image is None else hires.strength,
        }
    if slg := task.slg:
        pairs |= {
            "SLG scale": slg.scale,
            "Skip layers": str(list(slg.layers)),
            "Skip layer start": slg.start,
            "Skip layer end": slg.end,
        }
    pairs["VAE tiling"] = task.vae_tiling or None
    # As in stable-diffusion.cpp, each text encoder has a TE of its own.
    listed = (*pairs.items(), *model.part_names, ("Version", f"latentd {VERSION}"))
    settings = ", ".join(f"{k}: {_quoted(v)}" for k, v in listed if v is not None)
    negative = [f"Negative prompt: {task.negative_prompt}"] if task.negative_prompt else []
    return "\n".join([task.prompt, *negative, settings])
