"""Sets aside what a merged checkpoint carries besides the model."""

import re
from collections import Counter
from dataclasses import replace

from pipelines.checkpoints.training import MARKERS
from pipelines.configs import vaes
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec
from pipelines.specs.family import FamilySpec
from pipelines.warning_log import warn

# Left from training, and of no use to any program that generates.
IGNORED_KEYS = (
    r"model_ema\.|embedding_manager\.|denoiser\.|posterior_|(model\.)?model_sampling\.|ddim_"
    r"|\w*(alphas_cumprod\w*|betas|logvar|lvlb_weights|sigmas)$|.*\.position_ids$"
    r"|(cond_stage_model(\.1)?|conditioner\.embedders\.\d|text_encoders\.\w+)"
    r"\.(logit_scale|text_projection)"
)
# No denoiser has a layer of these names.
_OTHER_PARTS = (*vaes.PREFIXES, "text_encoders.", "cond_stage_model.", "conditioner.", "te.")
# The denoiser was trained with these, so another encoder in their place gives a wrong image.
_NEEDED_PARTS = {"cond_stage_model.roberta.": "AltDiffusion", "noise_augmentor.": "an unCLIP model"}
_GROUPS_SHOWN = 4


def without_other_parts(
    denoiser: ComponentSpec, family: FamilySpec, whole: CheckpointIndex
) -> ComponentSpec:
    """Return the denoiser with only its own tensors, and warn of those that nothing uses."""
    for prefix, label in _NEEDED_PARTS.items():
        if whole.has(prefix):
            raise ModelError(f"{whole.path}: it looks like {label}, which is not supported")
    names = list(whole.without(IGNORED_KEYS).tensors)
    if denoiser.header.prefix:
        names = [name for name in names if not name.startswith(denoiser.header.prefix)]
    else:
        names = [name for name in names if name.startswith(_OTHER_PARTS)]
        others = "|".join(map(re.escape, (*_OTHER_PARTS, *MARKERS)))
        denoiser = replace(denoiser, header=denoiser.header.without(f"{others}|{IGNORED_KEYS}"))

    choices = [vaes.PREFIXES, *(encoder.all_prefixes for encoder in family.encoders)]
    in_use = filter(None, (next(filter(whole.has, prefixes), None) for prefixes in choices))
    known = (*in_use, *family.checkpoint_prefixes, *MARKERS)
    _warn_of_skipped([name for name in names if not name.startswith(known)], family)
    return denoiser


def _warn_of_skipped(names: list[str], family: FamilySpec) -> None:
    if not names:
        return
    groups = Counter(name.partition(".")[0][:40] for name in names)
    shown = [f"{group!r} ({count})" for group, count in groups.most_common(_GROUPS_SHOWN)]
    more = " and others" if len(groups) > _GROUPS_SHOWN else ""
    warn(
        f"the model's file has tensors that {family.label} does not use, which were skipped: "
        f"{', '.join(shown)}{more}"
    )
