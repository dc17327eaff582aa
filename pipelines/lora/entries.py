"""Groups a LoRA file's tensors by the layer that they change. It imports no torch."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from pipelines.errors import AdapterError
from pipelines.formats.index import CheckpointIndex, TensorInfo
from pipelines.formats.reader import read_json
from pipelines.specs.component import Config

_PEFT_NAME = r"(?:\.(?!weight|bias)\w+)?"  # such as ".default"
# Each role that a tensor can have, and how its name then ends.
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
# The roles that have one spelling, which is the last segment of the name.
_LITERAL_ROLES = r"alpha|scalar|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2)"
_ROLE_GROUPS = "|".join(f"(?P<{role}>{pattern})" for role, pattern in _ROLES.items())
_TENSOR_NAME = re.compile(rf"(?P<layer>.+?)(?:\.(?P<literal>{_LITERAL_ROLES})|{_ROLE_GROUPS})")


@dataclass(frozen=True)
class LoraEntry:
    """What a file holds for one layer."""

    layer: str  # as the file spells it
    tensors: dict[str, TensorInfo] = field(default_factory=dict)  # by role
    alpha: float | None = None  # from PEFT's config, where no tensor has it
    rank: float | None = None  # likewise; PEFT's LoKr divides by it even with whole factors
    rank_stabilized: bool = False  # rsLoRA: alpha is divided by the rank's square root


def _peft_config(header: CheckpointIndex) -> Config:
    """Return PEFT's config: from the metadata, as diffusers saves it, or from a file beside."""
    if text := header.metadata.get("lora_adapter_metadata"):
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise AdapterError("its lora_adapter_metadata is not a JSON object") from error
    config_path = header.path.with_name("adapter_config.json")
    if header.path.stem == "adapter_model" and config_path.exists():
        return read_json(config_path)
    return {}


def _new_entry(layer: str, config: Config) -> LoraEntry:
    """Return an entry with no tensors yet, and with what PEFT's config says of this layer."""
    network_prefix = f"{layer.partition('.')[0]}."  # diffusers puts it before the config's keys

    def setting(key: str) -> Any:
        return config.get(network_prefix + key, config.get(key))

    alpha = setting("lora_alpha") or setting("alpha")
    alpha_by_pattern = setting("alpha_pattern")
    if isinstance(alpha_by_pattern, dict):
        path = layer.removeprefix(network_prefix).removeprefix("model.")
        for pattern, pattern_alpha in alpha_by_pattern.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", path):
                alpha = pattern_alpha
                break
    rank = setting("r") if config.get("peft_type") == "LOKR" else None
    return LoraEntry(
        layer,
        alpha=alpha if isinstance(alpha, int | float) else None,
        rank=rank if isinstance(rank, int) else None,
        rank_stabilized=bool(setting("use_rslora")),
    )


def read_entries(header: CheckpointIndex) -> list[LoraEntry]:
    """Return an entry for each layer. Raise `AdapterError` if any tensor has no known role."""
    entries: dict[str, LoraEntry] = {}
    config = _peft_config(header)
    for name, stored in header.tensors.items():
        match = _TENSOR_NAME.fullmatch(name)
        if not match:
            raise AdapterError(
                f"its tensor {name!r} belongs to no kind of adapter that is supported"
            )
        layer = match["layer"]
        role = match["literal"] or str(match.lastgroup)
        if layer not in entries:
            entries[layer] = _new_entry(layer, config)
        entries[layer].tensors[role] = stored
    if not entries:
        raise AdapterError("it holds no tensors")
    return list(entries.values())
