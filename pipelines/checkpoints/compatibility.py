"""Checks that the networks which were found for a model belong together."""

from collections import defaultdict

from pipelines.errors import ModelError
from pipelines.specs.component import ComponentSpec
from pipelines.specs.encoder_spec import EncoderSpec
from pipelines.specs.model import ModelSpec

Encoders = list[tuple[EncoderSpec, ComponentSpec]]


def check_compatible(model: ModelSpec) -> None:
    """Raise ModelError if the VAE or an encoder does not fit the denoiser."""
    _check_vae(model)
    _check_clip_order(model)
    by_context_key: dict[str, Encoders] = defaultdict(list)
    for spec, part in model.encoders:
        if spec.context_key:
            by_context_key[spec.context_key].append((spec, part))
    config = model.diffusion.config
    for key, encoders in by_context_key.items():
        _check_width("text", encoders, config.get(key))
    pooled = [(spec, part) for spec, part in model.encoders if spec.pooled]
    _check_width("pooled", pooled, config.get("pooled_projection_dim"))


def _check_vae(model: ModelSpec) -> None:
    family, vae = model.family, model.vae
    if vae.kind == family.vae.kind:
        shape = family.vae.architecture.shape(vae.config)
        latents = family.latent_format
        if shape.channels == latents.channels and shape.spatial_factor == latents.spatial_factor:
            return
    raise ModelError(f"{vae.header.path}: this VAE is for another family than {family.label}")


def _check_clip_order(model: ModelSpec) -> None:
    """Refuse two CLIPs in each other's place, whose widths would still add up."""
    clips = [(spec, part) for spec, part in model.encoders if spec.kind == "clip"]
    if len(clips) != 2:
        return
    (first_spec, first), (second_spec, second) = clips
    if first_spec.width(first) > second_spec.width(second):
        raise ModelError(f"{first.header.path}: it is the larger CLIP, which goes with --clip-g")


def _check_width(what: str, encoders: Encoders, needed: int | None) -> None:
    supplied = sum(spec.width(part) for spec, part in encoders)
    if encoders and needed and supplied != needed:
        paths = " and ".join(dict.fromkeys(str(part.header.path) for _, part in encoders))
        raise ModelError(
            f"{paths}: the text encoders and the denoiser are from different models "
            f"({supplied} {what} channels, where {needed} are needed)"
        )
