"""Sorts an adapter file's tensors by the layer that they change. Free of torch."""

import json
import re
from dataclasses import dataclass, field

from pipelines.errors import AdapterError
from pipelines.formats.index import CheckpointIndex, TensorInfo
from pipelines.formats.reader import read_json
from pipelines.specs.model import Config

_PEFT_NAME = r"(?:\.(?!weight|bias)\w+)?"  # such as ".default"
_ROLES = {
    "down": rf"[._]lora(?:_linear_layer)?[._]down\.weight|\.lora_A{_PEFT_NAME}\.weight",
    "up": rf"[._]lora(?:_linear_layer)?[._]up\.weight|\.lora_B{_PEFT_NAME}\.weight",
    "mid": r"\.lora_mid\.weight",
    "up_bias": rf"\.lora_B{_PEFT_NAME}\.bias",
    "magnitude": r"\.dora_scale",
    "row_magnitude": rf"\.lora_magnitude_vector{_PEFT_NAME}(?:\.weight)?",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
}
_PLAIN = r"alpha|scalar|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2)"
_ENDINGS = "|".join(f"(?P<{role}>{pattern})" for role, pattern in _ROLES.items())
_NAME = re.compile(rf"(?P<layer>.+?)(?:\.(?P<plain>{_PLAIN})|{_ENDINGS})")


@dataclass(frozen=True)
class LoraEntry:
    layer: str  # as the file spells it
    tensors: dict[str, TensorInfo] = field(default_factory=dict)  # by role
    alpha: float | None = None  # where PEFT's config has it, not a tensor
    rank: float | None = None  # likewise; PEFT's LoKr divides by it even with whole factors
    root_rank: bool = False  # rank-stabilised: alpha is divided by the rank's root


def _peft_config(header: CheckpointIndex) -> Config:
    """diffusers keeps it in the metadata, with each network's name before the keys."""
    if text := header.metadata.get("lora_adapter_metadata"):
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise AdapterError("its lora_adapter_metadata is not a JSON object") from error
    beside = header.path.with_name("adapter_config.json")
    return read_json(beside) if header.path.stem == "adapter_model" and beside.exists() else {}


def _entry(layer: str, config: Config) -> LoraEntry:
    network = f"{layer.partition('.')[0]}."

    def stated(key: str) -> Config | float | None:
        return config.get(network + key, config.get(key))

    alpha, patterns = stated("lora_alpha") or stated("alpha"), stated("alpha_pattern")
    if isinstance(patterns, dict):
        bare = layer.removeprefix(network).removeprefix("model.")
        own = (v for k, v in patterns.items() if re.fullmatch(rf"(.*\.)?({k})", bare))
        alpha = next(own, alpha)
    known = alpha if isinstance(alpha, int | float) else None
    rank = stated("r") if config.get("peft_type") == "LOKR" else None
    return LoraEntry(
        layer,
        alpha=known,
        rank=rank if isinstance(rank, int) else None,
        root_rank=bool(stated("use_rslora")),
    )


def read_entries(header: CheckpointIndex) -> list[LoraEntry]:
    entries: dict[str, LoraEntry] = {}
    config = _peft_config(header)
    for name, stored in header.tensors.items():
        if not (found := _NAME.fullmatch(name)):
            raise AdapterError(
                f"its tensor {name!r} belongs to no kind of adapter that is supported"
            )
        layer = found["layer"]
        if layer not in entries:
            entries[layer] = _entry(layer, config)
        entries[layer].tensors[found["plain"] or str(found.lastgroup)] = stored
    if not entries:
        raise AdapterError("it holds no tensors")
    return list(entries.values())
