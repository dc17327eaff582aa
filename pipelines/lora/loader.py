"""Loads a LoRA file as a patch for each component that it changes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from torch import Tensor, nn

from devices.layers.deltas import LowRank, WeightDelta
from devices.layers.lora import LoraPatch
from devices.quant.tensor import to_dense
from pipelines.errors import AdapterError
from pipelines.formats.index import CheckpointIndex, TensorInfo
from pipelines.lora.deltas import fit_to_layer, read_delta
from pipelines.lora.entries import read_entries
from pipelines.lora.key_map import LoraKeyMap, LoraTarget
from pipelines.warning_log import warn
from pipelines.weights.tensor_reader import TensorReader


@dataclass(frozen=True)
class LoadedLora:
    """A LoRA in host memory, matched to one model's layers."""

    patches: dict[str, LoraPatch]  # by component
    nbytes: int

    def with_max_rank(self, max_rank: int | None) -> "LoadedLora":
        """Return it with only its first ranks. As in A1111, the scale stays the same."""
        if max_rank is None:
            return self
        patches = {}
        for component, patch in self.patches.items():
            deltas = {module: _truncated(each, max_rank) for module, each in patch.deltas.items()}
            patches[component] = replace(patch, deltas=deltas, source=(patch.source, max_rank))
        return replace(self, patches=patches)


def _truncated(delta: WeightDelta, max_rank: int) -> WeightDelta:
    if not isinstance(delta.form, LowRank):
        warn("a LoRA's rank limit is ignored in those of its layers that are not plain LoRA")
        return delta
    return replace(delta, form=LowRank(delta.form.up[:, :max_rank], delta.form.down[:max_rank]))


def match_layers(
    header: CheckpointIndex, targets: LoraKeyMap, read: Callable[[TensorInfo], Tensor]
) -> list[tuple[LoraTarget, WeightDelta]]:
    """Return each layer that a file changes, with its delta. Any unknown layer is an error."""
    entries = [(entry, targets.find(entry.layer)) for entry in read_entries(header)]
    if unknown := [entry.layer for entry, found in entries if found is None]:
        raise AdapterError(
            f"it is for another family or variant: the model lacks {len(unknown)} of its "
            f"{len(entries)} layers, such as {unknown[0]!r}"
        )
    matched = []
    for entry, found in entries:
        delta = read_delta(entry, read)
        for target in found or ():
            matched.append((target, fit_to_layer(delta, entry.layer, target.source, target.shape)))
    if not matched:
        raise AdapterError("it changes no layer that the model uses")
    return matched


def load_adapter(
    header: CheckpointIndex, targets: LoraKeyMap, unbatched: Collection[str], source: object
) -> LoadedLora:
    """Load a LoRA or LyCORIS file for one model. Raise `AdapterError` if it does not fit.

    `unbatched` has the prefixes of the denoiser's layers whose input mixes the batch's rows.
    `source` is kept in each patch, so that another process can load the same one.
    """
    reader = TensorReader()

    def read(stored: TensorInfo) -> Tensor:
        # Copied out of the mapped file, because people overwrite LoRAs while they train them.
        return to_dense(reader.read(stored)).clone()

    by_component: dict[str, dict[nn.Module, WeightDelta]] = {}
    needs_uniform_batch = set()
    nbytes = 0
    for target, delta in match_layers(header, targets, read):
        deltas = by_component.setdefault(target.component, {})
        if target.module in deltas:
            raise AdapterError(f"it changes {target.path!r} twice, under two names")
        deltas[target.module] = delta
        nbytes += delta.nbytes
        if target.path.startswith(tuple(unbatched)):
            needs_uniform_batch.add(target.component)
    patches = {
        component: LoraPatch(deltas, component in needs_uniform_batch, source)
        for component, deltas in by_component.items()
    }
    return LoadedLora(patches, nbytes)
