"""Finds, among loose files, the text encoders and the VAE that a denoiser lacks."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice, product

from pipelines.checkpoints import detection
from pipelines.checkpoints.describe import wanted
from pipelines.checkpoints.identify import Checkpoint, assemble, find_parts
from pipelines.errors import ModelError
from pipelines.specs.family import EncoderSpec, FamilySpec

_MOST_TRIES = 200
# VAEs of one shape have one header, so only their names tell them apart.
_VAE_NAMES = {"sdxl": r"xl", "sd3": r"sd_?3", "flux": r"flux|^ae\b|z.?image"}
_SHARED_VAES = {"sdxl_refiner": "sdxl", "pixart": "sdxl"}
_SHARED_VAES |= dict.fromkeys(("flux_schnell", "chroma", "z_image"), "flux")


def _vae_owner(source: Checkpoint) -> str | None:
    """By its name, or else its folder's."""
    names = (each.name.lower() for each in (source.path, source.path.parent))
    return next(
        (k for name in names for k, mark in _VAE_NAMES.items() if re.search(mark, name)), None
    )


def _holds(source: Checkpoint, spec: EncoderSpec | None) -> bool:
    if source.header is None or detection.unsupported_kind(source.header):
        return False
    with suppress(ModelError):
        return bool(source.text_encoder(spec, alone=True) if spec else source.vae())
    return False


def _candidates(
    family: FamilySpec, spec: EncoderSpec | None, loose: Sequence[Checkpoint]
) -> list[Checkpoint]:
    found = [source for source in loose if _holds(source, spec)]
    if spec:
        return found
    own = _SHARED_VAES.get(family.name, family.name)
    return sorted(
        (s for s in found if _vae_owner(s) in (own, None)), key=lambda s: not _vae_owner(s)
    )


def missing_parts(
    main: Checkpoint, apart: Mapping[str, Checkpoint], loose: Sequence[Checkpoint]
) -> dict[str, Checkpoint]:
    """By their settings' names. Where several files would do, the first is taken."""
    if not (found := apart.get("diffusion_model", main).denoiser()):
        return {}
    family = found[0]
    present, missing = find_parts(family, main, apart)
    if not missing:
        return {}
    slots = {each.slot: each for each in family.encoders} | {"vae": None}
    choices: dict[str, list[Checkpoint | None]] = {}
    for slot, spec in slots.items():
        if slot not in present:
            choices[slot] = [
                *_candidates(family, spec, loose),
                *[None] * bool(spec and spec.optional),
            ]
    if lacking := [wanted(slots[slot]) for slot, sources in choices.items() if not sources]:
        raise ModelError(
            f"it is {family.label}, and the folder has no {' or '.join(lacking)} for it"
        )
    for sources in islice(product(*choices.values()), _MOST_TRIES):
        chosen = {slot: each for slot, each in zip(choices, sources, strict=True) if each}
        try:
            assemble(main, {**apart, **chosen})
            return chosen
        except ModelError as error:
            refusal = error
    raise ModelError(f"it is {family.label}, and no parts in the folder fit it ({refusal})")
