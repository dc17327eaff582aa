"""An adapter file, as a patch for each component that it changes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor, nn

from devices.layers.deltas import WeightDelta
from devices.layers.lora import LoraPatch
from devices.quant.tensor import to_dense
from pipelines.errors import AdapterError
from pipelines.formats.index import CheckpointIndex, TensorInfo
from pipelines.lora.deltas import for_layer, read_delta
from pipelines.lora.entries import read_entries
from pipelines.lora.key_map import LoraKeyMap, LoraTarget
from pipelines.weights.tensor_reader import TensorReader


@dataclass(frozen=True)
class LoadedLora:
    patches: dict[str, LoraPatch]  # by component
    nbytes: int


def match(
    header: CheckpointIndex, targets: LoraKeyMap, read: Callable[[TensorInfo], Tensor]
) -> list[tuple[LoraTarget, WeightDelta]]:
    entries = [(entry, targets.find(entry.layer)) for entry in read_entries(header)]
    if unknown := [entry.layer for entry, found in entries if found is None]:
        raise AdapterError(
            f"it is for another family or variant: the model lacks {len(unknown)} of its "
            f"{len(entries)} layers, such as {unknown[0]!r}"
        )
    matched = []
    for entry, found in entries:
        change = read_delta(entry, read)
        matched += [(t, for_layer(change, entry.layer, t.origin, t.shape)) for t in found or ()]
    if not matched:
        raise AdapterError("it changes no layer that the model uses")
    return matched


def load_adapter(
    header: CheckpointIndex, targets: LoraKeyMap, unbatched: Collection[str], source: object
) -> LoadedLora:
    """`unbatched` names the denoiser's layers whose input does not keep a pass's rows apart."""
    files = TensorReader()
    changes: dict[str, dict[nn.Module, WeightDelta]] = {}
    alone = set()
    # Copied out of the mapping, because people overwrite adapters while they train them.
    for target, change in match(
        header, targets, lambda stored: to_dense(files.read(stored)).clone()
    ):
        own = changes.setdefault(target.component, {})
        if own.setdefault(target.module, change) is not change:
            raise AdapterError(f"it changes {target.path!r} twice, under two names")
        if target.path.startswith(tuple(unbatched)):
            alone.add(target.component)
    size = sum(change.nbytes for own in changes.values() for change in own.values())
    return LoadedLora(
        {name: LoraPatch(own, name in alone, source) for name, own in changes.items()}, size
    )
