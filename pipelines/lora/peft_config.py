"""Reads the settings that PEFT and diffusers save with a LoRA, such as each layer's alpha."""

import json
import sys
from typing import Any

import regex

from pipelines.errors import AdapterError
from pipelines.formats.index import CheckpointIndex
from pipelines.formats.reader import read_json
from pipelines.specs.component import Config

_LAYER_NAME = regex.compile(r"[\w.]+")
_MAX_EXPRESSIONS = 100
_MAX_EXPRESSION_LENGTH = 1000
# Compiling unrolls counted repeats.
_COUNTED_REPEAT = regex.compile(r"(?s)\{[0-9,]*[0-9]{3}|\{.*\{.*\{")
_MATCH_SECONDS = 1


def read_config(header: CheckpointIndex) -> Config:
    """Return PEFT's config: from the metadata, as diffusers saves it, or from a file beside."""
    if text := header.metadata.get("lora_adapter_metadata"):
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise AdapterError("its lora_adapter_metadata is not a JSON object") from error
    config_path = header.path.with_name("adapter_config.json")
    if header.path.stem == "adapter_model" and config_path.exists():
        return read_json(config_path)
    return {}


def _number(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return value if is_number else None


class NetworkConfig:
    """PEFT's settings for one network. diffusers puts the network's prefix before each key."""

    def __init__(self, config: Config, prefix: str) -> None:
        def setting(key: str) -> Any:
            return config.get(prefix + key, config.get(key))

        self._alpha = setting("lora_alpha") or setting("alpha")
        self.rank = _number(setting("r")) if config.get("peft_type") == "LOKR" else None
        self.rank_stabilized = bool(setting("use_rslora"))

        patterns = setting("alpha_pattern")
        self._alphas: dict[str, Any] = patterns if isinstance(patterns, dict) else {}
        # Most are plain names, one for each layer, which need no search.
        self._positions = {pattern: index for index, pattern in enumerate(self._alphas)}
        self._expressions = [each for each in self._alphas if not _LAYER_NAME.fullmatch(each)]
        if len(self._expressions) > _MAX_EXPRESSIONS or any(
            len(each) > _MAX_EXPRESSION_LENGTH or _COUNTED_REPEAT.search(each)
            for each in self._expressions
        ):
            raise AdapterError("its alpha_pattern has too many or too large regular expressions")

    def alpha(self, layer: str) -> float | None:
        """Return a layer's alpha: that of the first pattern that its name ends with, if any."""
        if not self._alphas:
            return _number(self._alpha)
        path = layer.split(".", 1)[-1].removeprefix("model.")
        segments = path.split(".")
        endings = [".".join(segments[start:]) for start in range(len(segments))]
        matches = [ending for ending in endings if ending in self._alphas]
        for pattern in self._expressions:
            try:
                if regex.fullmatch(rf"(.*\.)?({pattern})", path, timeout=_MATCH_SECONDS):
                    matches.append(pattern)
            except (regex.error, TimeoutError, RecursionError) as error:
                raise AdapterError(f"its alpha_pattern {pattern!r} cannot be used") from error
        if not matches:
            return _number(self._alpha)
        return _number(self._alphas[min(matches, key=self._positions.__getitem__)])
