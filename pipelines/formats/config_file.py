"""Reads the small JSON and YAML files that lie beside weights."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from pipelines.errors import ModelError, one_line

_MAX_JSON_BYTES = 2**26  # a tokenizer's file is the largest
_MAX_YAML_BYTES = 2**16
_MAX_ALIASES = 16


class _YamlLoader(yaml.SafeLoader):
    """Allows only a few aliases, because merging them can take exponential time."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            self.aliases += 1
            if self.aliases > _MAX_ALIASES:
                raise ValueError("it has too many aliases")
        return super().compose_node(parent, index)


def _parse_yaml(content: bytes) -> Any:
    return yaml.load(content, _YamlLoader) or {}


def _read(path: Path, language: str, parse: Callable[[bytes], Any], limit: int) -> dict[str, Any]:
    try:
        if path.stat().st_size > limit:
            raise ValueError("it is too large")
        content = parse(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
    except Exception as error:  # PyYAML's constructors raise many types besides its own
        raise ModelError(f"{path}: not valid {language} ({one_line(error)})") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path}: not a {language} object")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file. Raise `ModelError` if there is none."""
    return _read(path, "JSON", json.loads, _MAX_JSON_BYTES)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file. Raise `ModelError` if there is none."""
    return _read(path, "YAML", _parse_yaml, _MAX_YAML_BYTES)
