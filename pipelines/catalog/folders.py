"""Reads a diffusers folder."""

import json
from collections.abc import Collection
from pathlib import Path

from pipelines.catalog import configs
from pipelines.catalog.errors import ModelError
from pipelines.catalog.families import FAMILIES, Family
from pipelines.catalog.headers import read_header
from pipelines.catalog.parts import Config, Model, Part, Prediction
from pipelines.catalog.stored import Header

_PREDICTIONS: dict[str, Prediction] = {"epsilon": "epsilon", "v_prediction": "v"}


def read_json(path: Path) -> Config:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path}: not a JSON object")
    return content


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


def read_component(folder: Path) -> tuple[Header, Config]:
    config = read_json(folder / "config.json")
    names = weight_files([path.name for path in folder.iterdir()])
    if not names:
        raise ModelError(f"{folder}: it holds no .safetensors or .bin weights")
    shards = [read_header(folder / name) for name in names]
    return Header(folder, {k: v for shard in shards for k, v in shard.tensors.items()}), config


def _family(folder: Path, unet: Config) -> Family:
    present = {name for name in ("text_encoder", "text_encoder_2") if (folder / name).is_dir()}
    for family in FAMILIES:
        if (
            {encoder.folder for encoder in family.encoders} == present
            and family.size_conditioned == (unet.get("addition_embed_type") == "text_time")
            and (family.heads is None)
            == bool(unet.get("use_linear_projection") or family.size_conditioned)
        ):
            return family
    raise ModelError(
        f"{folder}: its text encoders and UNet are not those of SD 1.x, SD 2.x or SDXL"
    )


def read_folder(folder: Path, vae: Part | None) -> Model:
    if not (folder / "unet").is_dir():
        raise ModelError(
            f"{folder}: not a diffusers folder of SD 1.x, SD 2.x or SDXL (it has no unet folder); "
            "to load a checkpoint, name the file itself"
        )
    header, unet = read_component(folder / "unet")
    family = _family(folder, unet)
    scheduler_file = folder / "scheduler/scheduler_config.json"
    scheduler = read_json(scheduler_file) if scheduler_file.exists() else {}
    prediction = scheduler.get("prediction_type", "epsilon")
    if scheduler and (
        prediction not in _PREDICTIONS or scheduler.get("beta_schedule") != "scaled_linear"
    ):
        raise ModelError(
            f"{scheduler_file}: only epsilon or v_prediction, on scaled_linear betas, is supported"
        )
    encoders = []
    for encoder in family.encoders:
        tensors, config = read_component(folder / encoder.folder)
        encoders.append(configs.text_encoder_part(tensors, encoder, config))
    vae_file = folder / "vae/config.json"
    own_vae = read_json(vae_file) if vae_file.exists() else {}
    size = unet.get("sample_size")
    return Model(
        name=folder.resolve().name,
        family=family,
        text_encoders=tuple(encoders),
        diffusion=Part(unet, header, "same"),
        vae=vae or configs.vae_part(*read_component(folder / "vae")),
        latent_scale=own_vae.get("scaling_factor", family.latent_scale),
        prediction=_PREDICTIONS[prediction] if scheduler else None,
        zero_snr=scheduler.get("rescale_betas_zero_snr", False),
        betas=(
            scheduler.get("beta_start", Model.betas[0]),
            scheduler.get("beta_end", Model.betas[1]),
        ),
        trained_size=8 * size if isinstance(size, int) else None,
    )
