"""Reads the pieces of a diffusers folder."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pipelines.errors import ModelError
from pipelines.families.registry import FAMILIES
from pipelines.formats.index import CheckpointIndex
from pipelines.formats.reader import read_header, read_json
from pipelines.specs.component import Config
from pipelines.specs.family import BetaSchedule, FamilySpec, FlowSchedule, Prediction
from pipelines.specs.model import ModelSpec

DENOISER_FOLDERS = ("unet", "transformer")
ENCODER_FOLDERS = tuple(
    dict.fromkeys(encoder.folder for family in FAMILIES.values() for encoder in family.encoders)
)
_EXTRA_DENOISER_FOLDERS = tuple(
    dict.fromkeys(extra.folder for family in FAMILIES.values() for extra in family.extra_denoisers)
)
NETWORK_FOLDERS = (*DENOISER_FOLDERS, *_EXTRA_DENOISER_FOLDERS, "vae", *ENCODER_FOLDERS)

_WEIGHT_FILE_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
_PREDICTIONS: dict[str, Prediction] = {"epsilon": "epsilon", "v_prediction": "v"}
_BETA_ROOTS = {"scaled_linear": 2, "linear": 1}


def weight_files(names: Collection[str], *, prefer_half: bool = False) -> list[str]:
    """Pick one variant of a component's weights, with all its shards, from its folder's files."""
    weights = sorted(name for name in names if name.startswith(_WEIGHT_FILE_STEMS))
    for suffix in (".safetensors", ".bin"):
        files = [name for name in weights if name.endswith(suffix)]
        half = [name for name in files if ".fp16" in name]
        full = [name for name in files if name.count(".") == 1]
        chosen = (half or full) if prefer_half else (full or half)
        if chosen:
            return chosen
    return []


def is_pipeline(path: Path) -> bool:
    """Say whether a path is a diffusers folder, with a subfolder for each network."""
    return any((path / name).is_dir() for name in NETWORK_FOLDERS)


def read_component(path: Path) -> tuple[CheckpointIndex, Config | None]:
    """Read the header of a file, or the header and config of a folder that holds one network."""
    if not path.is_dir():
        return read_header(path), None
    names = weight_files([each.name for each in path.iterdir()])
    if not names:
        raise ModelError(
            f"{path}: not a diffusers folder (it has no unet or transformer folder, and no weights "
            "of its own); to load a checkpoint, name the file itself"
        )
    header = replace(read_header(path / names[0]), path=path)
    return header, read_json(path / "config.json")


def _flow_schedule(stated: Config, default: FlowSchedule) -> FlowSchedule:
    last_sigma = stated.get("shift_terminal")
    if not stated.get("use_dynamic_shifting"):
        shift = stated.get("shift") or stated.get("flow_shift")  # as UniPC and DPM spell it
        return FlowSchedule(shift, last_sigma=last_sigma) if shift else default
    base_shift = stated.get("base_shift", 0.5)
    base_patches = stated.get("base_image_seq_len", 256)
    span = stated.get("max_image_seq_len", 4096) - base_patches
    growth = (stated.get("max_shift", 1.15) - base_shift) / span if span else 0
    return FlowSchedule(math.exp(base_shift + growth * (256 - base_patches)), growth, last_sigma)


def _with_scheduler_config(model: ModelSpec, path: Path) -> ModelSpec:
    stated = read_json(path)
    default = model.family.noise
    if isinstance(default, FlowSchedule):
        return replace(model, family=replace(model.family, noise=_flow_schedule(stated, default)))
    if not isinstance(default, BetaSchedule):
        return model
    prediction = stated.get("prediction_type", "epsilon")
    spacing = stated.get("beta_schedule")
    if prediction not in _PREDICTIONS or spacing not in _BETA_ROOTS:
        raise ModelError(
            f"{path}: only epsilon or v_prediction, on scaled_linear or linear betas, is supported"
        )
    betas = BetaSchedule(
        start=stated.get("beta_start", default.start),
        end=stated.get("beta_end", default.end),
        root=_BETA_ROOTS[spacing],
    )
    return replace(
        model,
        family=replace(model.family, noise=betas),
        prediction=_PREDICTIONS[prediction],
        zero_snr=stated.get("rescale_betas_zero_snr", False),
    )


def _with_vae_config(family: FamilySpec, stated: Config) -> FamilySpec:
    if family.variant_for_vae:
        family = family.variant_for_vae(stated) or family
    latent_format = replace(
        family.latent_format,
        scale=stated.get("scaling_factor") or family.latent_format.scale,
        shift=stated.get("shift_factor") or family.latent_format.shift,
    )
    return replace(family, latent_format=latent_format)


def with_configs(model: ModelSpec, folder: Path) -> ModelSpec:
    """Override the family's facts with what a folder's VAE and scheduler configs state."""
    vae = folder / "vae/config.json"
    if vae.exists():
        model = replace(model, family=_with_vae_config(model.family, read_json(vae)))
    scheduler = folder / "scheduler/scheduler_config.json"
    if scheduler.exists():
        model = _with_scheduler_config(model, scheduler)
    return model
