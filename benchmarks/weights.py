"""Models with seeded random weights, which cost what trained ones cost to load and run."""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from safetensors.torch import save_file
from torch import Tensor, nn

from benchmarks.key_maps import KEY_MAPS
from pipelines.checkpoints.identify import UNET, VAE
from pipelines.families.registry import FAMILIES
from pipelines.formats.index import CheckpointIndex
from pipelines.models.denoisers import UNet
from pipelines.models.text_encoders import build_encoder
from pipelines.specs.family import FamilySpec
from pipelines.specs.model import ComponentSpec, Config
from pipelines.weights.key_maps import tensor_source
from pipelines.weights.state_dict import build_empty


@dataclass(frozen=True)
class Blueprint:
    family_name: str
    unet: Config
    vae: Config
    clips: tuple[Config, ...]

    @property
    def family(self) -> FamilySpec:
        return FAMILIES[self.family_name]


def unet(channels: list[int], attention: list[bool], text_width: int, **more: Any) -> Config:
    return {
        "block_out_channels": channels,
        "down_block_types": ["CrossAttnDownBlock2D" if a else "DownBlock2D" for a in attention],
        "up_block_types": ["CrossAttnUpBlock2D" if a else "UpBlock2D" for a in attention[::-1]],
        "cross_attention_dim": text_width,
        "layers_per_block": 2,
        "sample_size": 64,
    } | more


def vae(channels: list[int], layers: int, **more: Any) -> Config:
    return {
        "block_out_channels": channels,
        "layers_per_block": layers,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    } | more


def clip(width: int, layers: int, activation: str) -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "hidden_act": activation,
    }


def open_clip_heads(channels: list[int]) -> Config:
    return {"attention_head_dim": [c // 64 for c in channels], "use_linear_projection": True}


def size_embedding(inputs: int) -> Config:
    return {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": inputs,
    }


_SD, _XL, _VAE = [320, 640, 1280, 1280], [320, 640, 1280], [128, 256, 512, 512]
FULL_SIZE = {
    "sd1": Blueprint(
        "sd1", unet(_SD, [True] * 3 + [False], 768), vae(_VAE, 2), (clip(768, 12, "quick_gelu"),)
    ),
    "sd2": Blueprint(
        "sd2",
        unet(_SD, [True] * 3 + [False], 1024) | open_clip_heads(_SD),
        vae(_VAE, 2),
        (clip(1024, 23, "gelu"),),
    ),
    "sdxl": Blueprint(
        "sdxl",
        unet(_XL, [False, True, True], 2048, transformer_layers_per_block=[1, 2, 10])
        | open_clip_heads(_XL)
        | size_embedding(2816),
        vae(_VAE, 2, scaling_factor=0.13025),
        (clip(768, 12, "quick_gelu"), clip(1280, 32, "gelu")),
    ),
}


def _random_tensor(seed_text: str, shape: torch.Size, dtype: torch.dtype, device: str) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(seed_text.encode()))
    values = torch.randn(shape, generator=generator, device=device)
    if values.ndim > 1:
        values /= math.sqrt(values[0].numel())
    elif seed_text.endswith("bias"):
        values = 0.02 * values
    else:
        values = 1 + 0.05 * values
    return values.half().to(dtype)


def randomise(
    network: nn.Module, label: str, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> Any:
    """Fill a network with seeded random weights that are exact in fp16.

    Activations stay near unit variance, so that the prompt matters.
    """
    first_names: dict[int, str] = {}
    pending = {}
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for name, parameter in network.state_dict(keep_vars=True).items():
            first_name = first_names.setdefault(id(parameter), name)  # tied weights stay equal
            pending[name] = threads.submit(
                _random_tensor, f"{label} {first_name}", parameter.shape, dtype, device
            )
    network.load_state_dict({name: each.result() for name, each in pending.items()}, assign=True)
    return network.eval()


def build(blueprint: Blueprint, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    """The networks, by their names in a diffusers folder."""
    builders = {
        "unet": partial(UNet.build, blueprint.unet),
        "vae": partial(AutoencoderKL.from_config, blueprint.vae),
    }
    for encoder, config in zip(blueprint.family.encoders, blueprint.clips, strict=True):
        projection = {"projection_dim": config["hidden_size"]} if encoder.projected else {}
        builders[encoder.folder] = partial(build_encoder, encoder, config | projection)
    return {name: randomise(build_empty(each), name, dtype) for name, each in builders.items()}


def renamed(network: nn.Module, config: Config, key_map: str) -> dict[str, Tensor]:
    """A network's tensors as a file with that naming holds them."""
    part = ComponentSpec(config, CheckpointIndex(Path(), {}), KEY_MAPS[key_map])
    state = network.state_dict()
    pieces: dict[str, list[Tensor]] = {}
    for origin, name in sorted((tensor_source(name, part), name) for name in state):
        tensor = state[name].T if origin.transposed else state[name]
        if key_map == "ldm_vae" and tensor.ndim == 2:
            tensor = tensor[..., None, None]
        halves = tensor.half().chunk(2)[::-1] if origin.swapped else [tensor.half()]
        pieces.setdefault(origin.name, []).extend(halves)
    return {name: torch.cat(tensors).contiguous() for name, tensors in pieces.items()}


def single_file(blueprint: Blueprint, built: dict[str, Any]) -> dict[str, Tensor]:
    parts = {
        UNET: renamed(built["unet"], blueprint.unet, "ldm_unet"),
        VAE: renamed(built["vae"], blueprint.vae, "ldm_vae"),
    }
    for encoder, config in zip(blueprint.family.encoders, blueprint.clips, strict=True):
        tensors = renamed(
            built[encoder.folder], config, "open_clip" if encoder.open_clip else "clip"
        )
        if encoder.unused_layers:
            first, spare = "resblocks.0.", f"resblocks.{config['num_hidden_layers']}."
            tensors |= {
                k.replace(first, spare): v.clone() for k, v in tensors.items() if first in k
            }
        parts[encoder.prefixes[0] + ("" if encoder.open_clip else "text_model.")] = tensors
    return {prefix + k: v for prefix, tensors in parts.items() for k, v in tensors.items()}


def full_size_file(family: str, folder: Path) -> Path:
    path = folder / f"random-{family}.safetensors"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        blueprint, partial_path = FULL_SIZE[family], path.with_suffix(".partial")
        tensors = single_file(blueprint, build(blueprint, torch.float16))
        if projection := [name for name in tensors if name.endswith("text_projection")]:
            # stable-diffusion.cpp applies it transposed; a symmetric one keeps that out of the way.
            matrix = tensors[projection[0]]
            tensors[projection[0]] = ((matrix + matrix.T) / math.sqrt(2)).contiguous()
        save_file(tensors, partial_path)
        partial_path.replace(path)
    return path
