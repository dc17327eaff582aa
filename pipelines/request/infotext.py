"""A picture's settings, as the text that A1111 stores and many programs read."""

import json
from collections.abc import Mapping

from pipelines.sampling.names import SAMPLERS, SCHEDULERS
from pipelines.specs.model import ModelSpec
from pipelines.tasks import ImageTask, Lora, VideoTask
from pipelines.version import VERSION

_UPSCALER_LABELS = {
    "latent": "Latent",
    "latent_bicubic": "Latent (bicubic)",
    "latent_nearest": "Latent (nearest-exact)",
    "lanczos": "Lanczos",
    "nearest": "Nearest",
}


def _quoted(value: object) -> str:
    text = str(value).encode(errors="replace").decode()  # a file's name need not be UTF-8
    return json.dumps(text, ensure_ascii=False) if any(mark in text for mark in ",:\n") else text


def _tag(lora: Lora) -> str:
    weights = dict.fromkeys(f"{weight:.15g}" for weight in (lora.text_weight, lora.weight))
    return f"<lora:{lora.file.name.encode(errors='replace').decode()}:{':'.join(weights)}>"


def _last_line(pairs: Mapping[str, object], model: ModelSpec) -> str:
    # As in stable-diffusion.cpp, each text encoder has a TE of its own.
    listed = (*pairs.items(), *model.part_names, ("Version", f"latentd {VERSION}"))
    return ", ".join(f"{k}: {_quoted(v)}" for k, v in listed if v is not None)


def infotext(task: ImageTask, model: ModelSpec) -> str:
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
    for index, control in enumerate(task.controls):
        pairs[f"ControlNet {index}"] = (
            f"Module: {'canny' if control.canny else 'none'}, Model: {control.file.name}, "
            f"Weight: {control.strength}, Guidance Start: {control.start}, "
            f"Guidance End: {control.end}"
        )
    pairs |= {
        "PhotoMaker": task.identity and task.identity.file.name,
        "Preset": None if task.preset == "exact" else task.preset,
        "VAE Decoder": task.decoder and task.decoder.name,
        "VAE tiling": task.vae_tiling or None,
    }
    negative = [f"Negative prompt: {task.negative_prompt}"] if task.negative_prompt else []
    prompt = " ".join([task.prompt, *map(_tag, task.loras)])
    return "\n".join([prompt, *negative, _last_line(pairs, model)])


def video_infotext(task: VideoTask, model: ModelSpec) -> str:
    pairs = {
        "Steps": task.steps,
        "Sampler": SAMPLERS[task.sampler].label,
        "CFG scale": f"{task.cfg_scale:.15g}",
        "Min CFG scale": f"{task.min_cfg_scale:.15g}",
        "Seed": task.seed,
        "Size": f"{task.width}x{task.height}",
        "Model": model.name,
        "Frames": task.frames,
        "FPS": task.fps,
        "Motion": task.motion,
        "Augmentation": task.augmentation,
        "RNG": "NV" if task.rng == "cuda" else "CPU",
    }
    return _last_line(pairs, model)
