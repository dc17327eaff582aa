"""Tells which denoiser a set of tensors is, or names what it is instead."""

import re
from collections.abc import Callable
from dataclasses import replace

from pipelines.configs import dits, unets, video_unets
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import FamilySpec
from pipelines.specs.model import ComponentSpec, Config

PREFIXES = ("model.diffusion_model.", "diffusion_model.", "unet.", "transformer.")

# These share most of their names with something that we run, so they are looked for first.
_COMPANIONS = {
    r"fuse_module\.": "PhotoMaker, which goes with --photomaker",
    r"lora[._](down|A)|hada_w1|lokr_w1": "a LoRA, which goes in --lora-dir",
    r"input_hint_block|controlnet_": "a ControlNet, which goes with --controlnet",
    r"^((taesd_)?decoder\.(layers\.)?)?\d+\.conv\.0\.": "TAESD, which goes with --taesd",
    r"^(emb_params|\*|clip_[lg])$": "a textual inversion, which goes in --embeddings-dir",
}
_UNSUPPORTED = {
    r"^patch_embedding\.": "a Wan video model",
    r"^(blocks\.0\.attn\.q\.|spiece_model)": "Wan's umT5 text encoder",
    r"^decoder\.upsamples\.0\.upsamples\.": "the VAE of Wan 2.2",
    r"^double_stream_modulation": "FLUX.2",
    r"^nerf_blocks\.": "Chroma Radiance",
    r"token_refiner\.": "a Hunyuan model",
    r"^__index_timestep_zero__": "Qwen-Image-Edit",
    r"\.addition_t_embedding\.": "Qwen-Image-Layered",
    r"^siglip_embedder\.": "Z-Image Omni",
}
_READERS: dict[str, Callable[[CheckpointIndex], tuple[FamilySpec, ComponentSpec]]] = {
    r"^(input|down)_blocks\..*\.time_mixer\.": video_unets.unet,
    r"^(input_blocks|down_blocks)\.": unets.unet,
    r"^(double_blocks|single_transformer_blocks)\.": dits.flux,
    r"^(joint_blocks|transformer_blocks\.0\.norm1_context)\.": dits.sd3,
    r"^(t_block|adaln_single)\.": dits.pixart,
    r"^transformer_blocks\.0\.img_mod\.": dits.qwen_image,
    r"^cap_pad_token$": dits.z_image,
}


def _first_kind(marks: dict[str, str], header: CheckpointIndex) -> str | None:
    names = "\n".join(header.inside(PREFIXES).tensors)
    return next(
        (kind for mark, kind in marks.items() if re.search(mark, names, re.MULTILINE)), None
    )


def companion_kind(header: CheckpointIndex) -> str | None:
    return _first_kind(_COMPANIONS, header)


def unsupported_kind(header: CheckpointIndex) -> str | None:
    return _first_kind(_UNSUPPORTED, header)


def denoiser(
    header: CheckpointIndex, config: Config | None = None
) -> tuple[FamilySpec, ComponentSpec] | None:
    """None if the tensors hold no denoiser. `config` is a diffusers folder's."""
    if companion_kind(header):
        return None
    edits = "Qwen-Image-Edit" if config and config.get("zero_cond_t") else None
    if kind := unsupported_kind(header) or edits:
        raise ModelError(f"{header.path}: it looks like {kind}, which is not supported")
    header = header.inside(PREFIXES)
    names = "\n".join(header.tensors)
    read = next((r for mark, r in _READERS.items() if re.search(mark, names, re.MULTILINE)), None)
    if read is None:
        return None
    if config and read is unets.unet:
        return unets.configured_unet(header, config)
    family, part = read(header)
    if config and read is dits.pixart:  # left unstated, diffusers derives it from the size
        config = {"interpolation_scale": None} | config
    return family, replace(part, config=part.config | (config or {}))
