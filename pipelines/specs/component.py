"""One network of a model: its config, its stored tensors, and the names that they go by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipelines.formats.index import CheckpointIndex

Config = dict[str, Any]

# Takes a parameter's name in diffusers or transformers, and returns its name in the file. Mapping
# this way round lets an error name a missing tensor as the file would spell it.
KeyMap = Callable[[str, "ComponentSpec"], str]


@dataclass(frozen=True)
class ComponentSpec:
    """A network as it was found in a checkpoint. It is pickled, so `key_map` is no lambda."""

    config: Config
    header: CheckpointIndex
    key_map: KeyMap
    kind: str = ""  # of a VAE or a ControlNet: its architecture


def same_keys(name: str, part: ComponentSpec) -> str:
    """Map the names of a file that already uses the library's."""
    return name
