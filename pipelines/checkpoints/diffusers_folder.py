"""Reads the pieces of a diffusers folder."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pipelines.errors import ModelError
from pipelines.families.registry import FAMILIES
from pipelines.formats.index import CheckpointIndex
from pipelines.formats.reader import read_header, read_json
from pipelines.specs.family import BetaSchedule, FlowSchedule
from pipelines.specs.model import Config, ModelSpec, Prediction

DENOISER_FOLDERS = ("unet", "transformer")
ENCODER_FOLDERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "image_encoder")
NETWORK_FOLDERS = (*DENOISER_FOLDERS, "vae", *ENCODER_FOLDERS)
_PREDICTIONS: dict[str, Prediction] = {"epsilon": "epsilon", "v_prediction": "v"}
_BETA_ROOTS = {"scaled_linear": 2, "linear": 1}


def weight_files(names: Collection[str], *, prefer_half: bool = False) -> list[str]:
    """One variant of a component's weights, all its shards, out of its folder's file names."""
    for suffix in (".safetensors", ".bin"):
        for half in (prefer_half, not prefer_half):
            chosen = [
                name
                for name in names
                if name.startswith(("diffusion_pytorch_model", "model", "pytorch_model"))
                and name.endswith(suffix)
                and ((".fp16" in name) if half else name.count(".") == 1)
            ]
            if chosen:
                return sorted(chosen)
    return []


def is_pipeline(path: Path) -> bool:
    return any((path / name).is_dir() for name in NETWORK_FOLDERS)


def read_component(path: Path) -> tuple[CheckpointIndex, Config | None]:
    """A file, or a folder of one network and its config."""
    if not path.is_dir():
        return read_header(path), None
    if not (names := weight_files([each.name for each in path.iterdir()])):
        raise ModelError(
            f"{path}: not a diffusers folder (it has no unet or transformer folder, and no weights "
            "of its own); to load a checkpoint, name the file itself"
        )
    return replace(read_header(path / names[0]), path=path), read_json(path / "config.json")


def _flow(stated: Config, usual: FlowSchedule) -> FlowSchedule:
    if not stated.get("use_dynamic_shifting"):
        shift = stated.get("shift") or stated.get("flow_shift")  # as UniPC and DPM spell it
        return FlowSchedule(shift, last_sigma=stated.get("shift_terminal")) if shift else usual
    low, high = stated.get("base_shift", 0.5), stated.get("max_shift", 1.15)
    few, many = stated.get("base_image_seq_len", 256), stated.get("max_image_seq_len", 4096)
    growth = (high - low) / (many - few) if many != few else 0
    return FlowSchedule(math.exp(low + growth * (256 - few)), growth, stated.get("shift_terminal"))


def _with_scheduler(model: ModelSpec, path: Path) -> ModelSpec:
    stated, usual = read_json(path), model.family.noise
    if isinstance(usual, FlowSchedule):
        return replace(model, family=replace(model.family, noise=_flow(stated, usual)))
    prediction, spacing = stated.get("prediction_type", "epsilon"), stated.get("beta_schedule")
    if prediction not in _PREDICTIONS or spacing not in _BETA_ROOTS:
        raise ModelError(
            f"{path}: only epsilon or v_prediction, on scaled_linear or linear betas, is supported"
        )
    start, end = stated.get("beta_start", usual.start), stated.get("beta_end", usual.end)
    return replace(
        model,
        family=replace(model.family, noise=BetaSchedule(start, end, _BETA_ROOTS[spacing])),
        prediction=_PREDICTIONS[prediction],
        zero_snr=stated.get("rescale_betas_zero_snr", False),
    )


def with_configs(model: ModelSpec, folder: Path) -> ModelSpec:
    """What a folder states overrides the family's usual values."""
    family = model.family
    if (folder / "vae/config.json").exists():
        vae = read_json(folder / "vae/config.json")
        scale = vae.get("scaling_factor") or family.latent_scale
        if family.name == "pixart" and scale == FAMILIES["pixart_alpha"].latent_scale:
            family = FAMILIES["pixart_alpha"]
        shift = vae.get("shift_factor") or family.latent_shift
        model = replace(model, family=replace(family, latent_scale=scale, latent_shift=shift))
    scheduler = folder / "scheduler/scheduler_config.json"
    return _with_scheduler(model, scheduler) if scheduler.exists() else model
