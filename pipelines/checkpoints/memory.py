"""The memory that a part needs, from its header."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from devices.device import streamed_block_limit
from pipelines.configs.text_encoders import text_width
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import FamilySpec
from pipelines.specs.model import ComponentSpec, Config, ModelSpec, UpscalerSpec, components

_VOCABULARY = re.compile(r"token_emb|embed_tokens|shared\.")
_BLOCK = re.compile(r"(\w*blocks|layers)\.\d+\.")
_TILE = 512**2  # pixels


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, but for the activations."""

    stored: int
    halved: int  # with nothing wider than 16 bits
    widened: int  # in fp32
    compact: bool  # it stays as stored, wherever it is
    fixed: int  # the part that stays on the device when the rest is streamed
    staging: int  # the two blocks that streaming holds
    block: int  # the largest that a split moves as one
    overflows_fp16: bool = False  # it overflows fp16
    activations: int = 0  # values alive at once, for one picture of the default size

    def resident(self, *, on_host: bool, fp32: bool) -> int:
        if not fp32:
            return self.halved
        return self.widened if on_host and not self.compact else self.stored


def estimate_weights(header: CheckpointIndex, compact: bool = False) -> MemoryEstimate:
    streamed, blocks, fixed = [0], Counter[str](), 0
    for name, stored in header.tensors.items():
        if len(stored.shape) < 2 or name.endswith("pos_embed"):
            fixed += stored.nbytes
        elif not _VOCABULARY.search(name):  # only a prompt's rows are sent
            streamed.append(stored.nbytes)
        if block := _BLOCK.match(name):
            blocks[block[0]] += stored.nbytes
    return MemoryEstimate(
        stored=header.nbytes,
        halved=sum(min(stored.nbytes, 2 * stored.values) for stored in header.tensors.values()),
        widened=4 * header.parameters,
        compact=compact or header.compact,
        fixed=fixed,
        staging=2 * max(streamed_block_limit(header.nbytes), *streamed),
        block=max(blocks.values(), default=0),
    )


def denoiser_activations(family: FamilySpec, config: Config, size: int) -> int:
    """A rough multiple of its widest state, as below. Smaller passes and tiles absorb the error."""
    cells, rows = (size // 8) ** 2, 1 if family.defaults.cfg_scale == 1 else 2
    if family.unet or family.video:
        rows *= 25 if family.video else 1
        return 40 * rows * cells * int(config["block_out_channels"][0])
    stated = (config.get(key) for key in ("dim", "caption_projection_dim", "cross_attention_dim"))
    width = next(filter(None, stated), None) or 128 * config["num_attention_heads"]
    return 24 * rows * (cells // 4 + 512) * int(width)


def _activations(name: str, part: ComponentSpec, model: ModelSpec) -> int:
    config = part.config
    if name == "diffusion":
        return denoiser_activations(model.family, config, model.default_size)
    if name == "vae":
        return 10 * _TILE * int(config.get("base_dim") or config["block_out_channels"][0])
    return 12 * _TILE * int(config["width"]) if name == "upscaler" else 64 * 512 * text_width(part)


def activations_per_value(stage: str, model: ModelSpec) -> float | None:
    """For each value of a pass's latents or tile."""
    family, cells = model.family, (model.default_size // 8) ** 2
    if family.video or stage not in ("diffusion", "vae_decode", "vae_encode"):
        return None
    if stage == "diffusion":
        rows = 1 if family.defaults.cfg_scale == 1 else 2
        channels = 9 if model.inpaints else family.latent_channels
        return _activations(stage, model.diffusion, model) / (rows * cells * channels)
    per_pixel = _activations("vae", model.vae, model) / _TILE
    return per_pixel / 3 if stage == "vae_encode" else per_pixel * 64 / family.latent_channels


def estimate_model(model: ModelSpec, upscaler: UpscalerSpec | None) -> dict[str, MemoryEstimate]:
    found = {}
    for name, part in components(model, upscaler).items():
        needs = estimate_weights(part.header, model.compact)
        if part.key_map in ("ldm_unet", "svd_unet"):  # a split moves whole levels
            needs = replace(needs, block=needs.block * (part.config["layers_per_block"] + 1))
        activations = _activations(name, part, model)
        found[name] = replace(needs, overflows_fp16=model.overflows(name), activations=activations)
    return found


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 10**8 else f"{size / 1e6:.1f} MB"
