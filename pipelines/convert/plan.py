"""Decides each tensor's type, from the header. Free of torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipelines.checkpoints import diffusers_folder
from pipelines.errors import ModelError
from pipelines.formats.index import BLOCKS, FP8, QUANTIZED, CheckpointIndex, TensorInfo, byte_size

Rules = list[tuple[re.Pattern[str], str]]

_WIDE = ("F32", "F16", "BF16")
_TYPES = {".gguf": _WIDE + QUANTIZED, ".safetensors": _WIDE + FP8}
_UNUSED = r"model_ema\.|.*\.position_ids$"
# The ways in and out of a network are small, and every other layer inherits their errors.
_SENSITIVE = re.compile(
    r"(img|txt|time|vector|guidance)_in\.|final_layer\.|embedd(er|ing)|pos_embed|time_embed"
    r"|label_emb|distilled_guidance|relative_attention_bias|attn_rel_b|scale_shift_table"
    r"|pad_token|text_projection|^(.*diffusion_model\.)?(norm|proj)_out\."
)
# For rows that blocks of 256 do not divide: a type with blocks of 32 that is no coarser.
_SHORTER_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0",
                   "IQ4_XS": "IQ4_NL"}  # fmt: skip


@dataclass(frozen=True)
class Conversion:
    header: CheckpointIndex
    types: dict[str, str]  # by tensor
    gguf: bool

    def size(self, name: str) -> int:
        return byte_size(self.types[name], self.header[name].values)


def parse_type(spelling: str) -> str:
    name = spelling.strip().upper().replace("FP", "F").removesuffix("FN")
    if name not in (known := _WIDE + FP8 + QUANTIZED):
        raise ModelError(f"no type {spelling!r}; there are {', '.join(known).lower()}")
    return name


def parse_rules(texts: Sequence[str]) -> Rules:
    rules = []
    for text in texts:
        # A comma ends a rule only after its type, since a pattern may hold commas too.
        if not re.fullmatch(r"(?s).+=\s*\w+\s*,?", text):
            raise ModelError(f"write the rule {text!r} as regex=type")
        for pattern, kind in re.findall(r"(?s)\s*(.+?)=\s*(\w+)\s*(?:,|$)", text):
            try:
                rules.append((re.compile(pattern), parse_type(kind)))
            except re.error as error:
                raise ModelError(f"the rule {pattern!r} is not a valid regex ({error})") from error
    return rules


def _unchanged(stored: TensorInfo, allowed: Sequence[str]) -> str:
    """Its own type where the format can hold that, or else one that keeps its values."""
    rows_are_blocks = (stored.shape or (1,))[-1] % BLOCKS[stored.dtype][0] == 0
    if stored.dtype in allowed and rows_are_blocks and stored.scale is None:
        return stored.dtype
    return "F32" if stored.dtype == "F64" or len(stored.shape) < 2 else "F16"


def _type_of(stored: TensorInfo, usual: str | None, rules: Rules, allowed: Sequence[str]) -> str:
    ruled = next((kind for pattern, kind in rules if pattern.search(stored.name)), None)
    wanted, own = ruled or usual, _unchanged(stored, allowed)
    if wanted is None or wanted in _WIDE:
        return wanted or own
    if len(stored.shape) == 2 and stored.values and (ruled or not _SENSITIVE.search(stored.name)):
        for kind in (wanted, _SHORTER_BLOCKS.get(wanted, wanted)):
            if stored.shape[1] % BLOCKS[kind][0] == 0:
                return kind
    return "F16" if own == "F32" and len(stored.shape) > 1 else own


def plan_conversion(source: Path, output: Path, usual: str | None, rules: Rules) -> Conversion:
    suffix = output.suffix.lower()
    if suffix not in _TYPES:
        raise ModelError(f"{output}: its name must end in .gguf or .safetensors")
    for kind in (usual, *(kind for _, kind in rules)):
        if kind and kind not in _TYPES[suffix]:
            names = ", ".join(_TYPES[suffix]).lower()
            raise ModelError(f"{output}: such a file cannot hold {kind.lower()}, only {names}")
    if diffusers_folder.is_pipeline(source):
        raise ModelError(f"{source}: convert the folders inside it one by one")
    header = diffusers_folder.read_component(source)[0].without(_UNUSED)
    for pattern, _ in rules:
        if not any(map(pattern.search, header.tensors)):
            raise ModelError(f"{source}: the rule {pattern.pattern!r} matches no tensor")
    types = {}
    for name, stored in header.tensors.items():
        if stored.dtype in ("I32", "I64") and stored.values <= 1:  # a counter or a marker
            types[name] = stored.dtype
        else:
            stored.require_readable()
            types[name] = _type_of(stored, usual, rules, _TYPES[suffix])
    return Conversion(header, types, suffix == ".gguf")
