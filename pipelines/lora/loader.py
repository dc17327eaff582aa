"""An adapter file, as a patch for each component that it changes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor, nn

from devices.layers.deltas import Change
from devices.layers.lora import Patch
from devices.quant.tensor import dense
from pipelines.errors import AdapterError
from pipelines.formats.index import Header, Stored
from pipelines.lora.deltas import for_layer, read_change
from pipelines.lora.entries import read_entries
from pipelines.lora.key_map import Target, Targets
from pipelines.weights.tensor_reader import Files


@dataclass(frozen=True)
class Loaded:
    patches: dict[str, Patch]  # by component
    nbytes: int


def match(
    header: Header, targets: Targets, read: Callable[[Stored], Tensor]
) -> list[tuple[Target, Change]]:
    entries = [(entry, targets.find(entry.layer)) for entry in read_entries(header)]
    if unknown := [entry.layer for entry, found in entries if found is None]:
        raise AdapterError(
            f"it is for another family or variant: the model lacks {len(unknown)} of its "
            f"{len(entries)} layers, such as {unknown[0]!r}"
        )
    matched = []
    for entry, found in entries:
        change = read_change(entry, read)
        matched += [(t, for_layer(change, entry.layer, t.origin, t.shape)) for t in found or ()]
    if not matched:
        raise AdapterError("it changes no layer that the model uses")
    return matched


def load_adapter(
    header: Header, targets: Targets, unbatched: Collection[str], source: object
) -> Loaded:
    """`unbatched` names the denoiser's layers whose input does not keep a pass's rows apart."""
    files = Files()
    changes: dict[str, dict[nn.Module, Change]] = {}
    alone = set()
    # Copied out of the mapping, because people overwrite adapters while they train them.
    for target, change in match(header, targets, lambda stored: dense(files.read(stored)).clone()):
        own = changes.setdefault(target.component, {})
        if own.setdefault(target.module, change) is not change:
            raise AdapterError(f"it changes {target.path!r} twice, under two names")
        if target.path.startswith(tuple(unbatched)):
            alone.add(target.component)
    size = sum(change.nbytes for own in changes.values() for change in own.values())
    return Loaded({name: Patch(own, name in alone, source) for name, own in changes.items()}, size)
