"""Finds, among loose files, the text encoders and the VAE that a denoiser lacks."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice, product

from pipelines.checkpoints.checkpoint import Checkpoint
from pipelines.checkpoints.describe import part_label
from pipelines.checkpoints.identify import assemble, find_parts, part_slots
from pipelines.errors import ModelError
from pipelines.families.registry import FAMILIES
from pipelines.specs.encoder_spec import EncoderSpec
from pipelines.specs.family import FamilySpec
from pipelines.specs.vae_spec import VaeSpec

_MAX_COMBINATIONS = 200


def missing_parts(
    main: Checkpoint, separate: Mapping[str, Checkpoint], loose: Sequence[Checkpoint]
) -> dict[str, Checkpoint]:
    """Return the loose files that complete a model, by setting. The first that fit are taken."""
    found = separate.get("diffusion_model", main).denoiser()
    if not found:
        return {}
    family, _ = found
    present, missing = find_parts(family, main, separate)
    if not missing:
        return {}
    absent = {slot: spec for slot, spec in part_slots(family).items() if slot not in present}
    choices = {slot: _candidates(family, spec, loose) for slot, spec in absent.items()}
    if lacking := [part_label(absent[slot]) for slot, files in choices.items() if not files]:
        raise ModelError(
            f"it is {family.label}, and the folder has no {' or '.join(lacking)} for it"
        )
    for files in islice(product(*choices.values()), _MAX_COMBINATIONS):
        chosen = {slot: file for slot, file in zip(choices, files, strict=True) if file}
        try:
            assemble(main, {**separate, **chosen})
            return chosen
        except ModelError as error:
            last_error = error
    raise ModelError(f"it is {family.label}, and no parts in the folder fit it ({last_error})")


def _candidates(
    family: FamilySpec, spec: EncoderSpec | None, loose: Sequence[Checkpoint]
) -> Sequence[Checkpoint | None]:
    """Return the files to try for an encoder or the VAE, best first. None leaves it out."""
    files = [file for file in loose if _holds(file, family, spec)]
    if spec:
        return [*files, None] if spec.optional else files
    named_for_it = [file for file in files if _vae_by_name(file) == family.vae]
    unnamed = [file for file in files if _vae_by_name(file) is None]
    return named_for_it + unnamed


def _holds(file: Checkpoint, family: FamilySpec, spec: EncoderSpec | None) -> bool:
    if file.header is None:
        return False
    try:
        part = file.text_encoder(spec, alone=True) if spec else file.vae(family)
    except ModelError:
        return False
    return part is not None


def _vae_by_name(file: Checkpoint) -> VaeSpec | None:
    """Return the VAE that a file's name, or else its folder's, says that it is."""
    for path in (file.path, file.path.parent):
        for family in FAMILIES.values():
            pattern = family.vae.file_names
            if pattern and re.search(pattern, path.name.lower()):
                return family.vae
    return None
