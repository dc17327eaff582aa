"""Decides the type of each tensor in a conversion, from the header. It imports no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devices.quant.methods import QUANT_METHODS
from pipelines.checkpoints import diffusers_folder
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex, TensorInfo, block_layout, byte_size

Rules = list[tuple[re.Pattern[str], str]]  # a tensor whose name matches gets the type

_FLOAT_TYPES = ("F32", "F16", "BF16")
_SUFFIXES = (".safetensors", ".gguf")
_IGNORED_KEYS = r"model_ema\.|.*\.position_ids$"
# The ways in and out of a network are small, and every other layer inherits their errors.
_SENSITIVE = re.compile(
    r"(img|txt|time|vector|guidance)_in\.|final_layer\.|embedd(er|ing)|pos_embed|time_embed"
    r"|label_emb|distilled_guidance|relative_attention_bias|attn_rel_b|scale_shift_table"
    r"|pad_token|text_projection|^(.*diffusion_model\.)?(norm|proj)_out\."
)


@dataclass(frozen=True)
class Conversion:
    """The tensors to write, and the type of each."""

    header: CheckpointIndex
    types: dict[str, str]  # by tensor
    gguf: bool

    def size(self, name: str) -> int:
        """Return the bytes that a tensor takes in the new file."""
        return byte_size(self.types[name], self.header[name].values)


def _writable_types(*suffixes: str) -> list[str]:
    quantized = [name for name, method in QUANT_METHODS.items() if method.file_suffix in suffixes]
    return [*_FLOAT_TYPES, *quantized]


def parse_type(spelling: str) -> str:
    """Return the type that a person means by `q4_k`, `fp16` or `fp8_e4m3fn`."""
    known = _writable_types(*_SUFFIXES)
    upper = spelling.strip().upper()
    for name in (upper, upper.replace("FP", "F").removesuffix("FN")):
        if name in known:
            return name
    raise ModelError(f"no type {spelling!r}; there are {', '.join(known).lower()}")


def parse_rules(texts: Sequence[str]) -> Rules:
    """Parse texts that each hold rules as `regex=type`, separated by commas."""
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


def _rows_are_whole_blocks(stored: TensorInfo, kind: str) -> bool:
    block_size, _ = block_layout(kind)
    return (stored.shape or (1,))[-1] % block_size == 0


def _unchanged_type(stored: TensorInfo, allowed: Sequence[str]) -> str:
    """Return its own type where the new file can hold that, or else one that keeps its values."""
    self_contained = stored.scale is None and not stored.aux
    if stored.dtype in allowed and self_contained and _rows_are_whole_blocks(stored, stored.dtype):
        return stored.dtype
    return "F32" if stored.dtype == "F64" or len(stored.shape) < 2 else "F16"


def _choose_type(
    stored: TensorInfo, default_type: str | None, rules: Rules, allowed: Sequence[str]
) -> str:
    by_rule = next((kind for pattern, kind in rules if pattern.search(stored.name)), None)
    wanted = by_rule or default_type
    unchanged = _unchanged_type(stored, allowed)
    if wanted is None:
        return unchanged
    if wanted in _FLOAT_TYPES:
        return wanted
    is_matrix = len(stored.shape) == 2 and stored.values > 0
    if is_matrix and (by_rule or not _SENSITIVE.search(stored.name)):
        for kind in (wanted, QUANT_METHODS[wanted].fallback):
            if kind and _rows_are_whole_blocks(stored, kind):
                return kind
    return "F16" if unchanged == "F32" and len(stored.shape) > 1 else unchanged


def plan_conversion(
    source: Path, output: Path, default_type: str | None, rules: Rules
) -> Conversion:
    """Choose each tensor's type: by the first rule that matches, else `default_type`, else its own.

    Only matrices are quantized, and the sensitive ones only by a rule.
    """
    suffix = output.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ModelError(f"{output}: its name must end in .gguf or .safetensors")
    allowed = _writable_types(suffix)
    for kind in (default_type, *(kind for _, kind in rules)):
        if kind and kind not in allowed:
            names = ", ".join(allowed).lower()
            raise ModelError(f"{output}: such a file cannot hold {kind.lower()}, only {names}")
    if diffusers_folder.is_pipeline(source):
        raise ModelError(f"{source}: convert the folders inside it one by one")
    header = diffusers_folder.read_component(source)[0].without(_IGNORED_KEYS)
    for pattern, _ in rules:
        if not any(map(pattern.search, header.tensors)):
            raise ModelError(f"{source}: the rule {pattern.pattern!r} matches no tensor")
    types = {}
    for name, stored in header.tensors.items():
        if stored.dtype in ("I32", "I64") and stored.values <= 1:  # a counter or a marker
            types[name] = stored.dtype
        else:
            stored.require_readable()
            types[name] = _choose_type(stored, default_type, rules, allowed)
    return Conversion(header, types, gguf=suffix == ".gguf")
