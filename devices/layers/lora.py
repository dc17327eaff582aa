"""Applies LoRAs to a placed module, without ever altering its weights.

Forward hooks add each row's own LoRAs to the layers' outputs. When every row of several passes has
the same LoRAs, those may instead be merged into a second copy of the weights.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.nn import functional

from devices.device import LoraMode
from devices.layers.deltas import LowRank, WeightDelta
from devices.layers.modules import Embedding, Layer, LayerConfig

_PASSES_BEFORE_MERGING = 2  # tasks that take turns with other LoRAs never get this far


@dataclass(frozen=True, eq=False)
class LoraPatch:
    """One LoRA's deltas for the layers and norms of one placed module."""

    deltas: Mapping[nn.Module, WeightDelta]
    # It changes a layer whose input mixes the batch's rows, so they must all have the same LoRAs.
    needs_uniform_batch: bool = False
    source: object = None  # from which another process can load the same patch


LoraPatches = tuple[tuple[LoraPatch, float], ...]  # with their strengths
_Deltas = list[tuple[WeightDelta, float]]  # of one layer, with their strengths
_Forward = Callable[..., Tensor]


class _RowSpan(NamedTuple):
    """Neighboring rows of a batch that have the same deltas for a layer."""

    start: int
    stop: int
    deltas: _Deltas


def _dense_weight(module: Any) -> Tensor:
    if isinstance(module, Embedding):
        return module.table.dequantize()
    weight: Tensor = module.dense_weight() if isinstance(module, Layer) else module.weight
    return weight


def _merged_weight_and_bias(module: Any, deltas: _Deltas) -> tuple[Tensor, Tensor | None]:
    base = _dense_weight(module)
    bias = getattr(module, "bias", None)
    weight = base.float()
    for delta, strength in deltas:
        if delta.form is not None:
            weight = weight.add(delta.matrix(lambda: base).view(base.shape), alpha=strength)
        if delta.bias is not None:
            bias = (strength * delta.bias + (0 if bias is None else bias)).to(base.dtype)
    return weight.to(base.dtype), bias


def _merged_forward(module: nn.Module, deltas: _Deltas) -> _Forward:
    """Return the forward function of a copy of a layer or norm, with the deltas merged in."""
    weight, bias = _merged_weight_and_bias(module, deltas)
    if isinstance(module, Layer):
        return module.with_weight(weight, bias)
    if isinstance(module, Embedding):
        return partial(functional.embedding, weight=weight)
    clone: Any = copy.copy(module)
    vars(clone).pop("forward", None)
    clone._parameters = {}  # the shallow copy shares the original's
    clone.weight = weight
    clone.bias = bias
    forward: _Forward = clone.forward
    return forward


def _add_table_deltas(module: nn.Module, deltas: _Deltas, tokens: Tensor, output: Tensor) -> None:
    for delta, strength in deltas:
        if isinstance(delta.form, LowRank) and delta.magnitude is None:
            rows = functional.embedding(tokens, delta.form.up) @ delta.form.down * delta.scale
        else:
            rows = functional.embedding(tokens, delta.matrix(partial(_dense_weight, module)))
        output.add_(rows.to(output.dtype), alpha=strength)


def _add_deltas(module: nn.Module, deltas: _Deltas, x: Tensor, output: Tensor) -> None:
    """Change `output` in place to what the module would give for `x` with these deltas."""
    if isinstance(module, Embedding | nn.Embedding):
        _add_table_deltas(module, deltas, x, output)
        return
    if not isinstance(module, Layer):  # a norm, which is cheap to run again
        output.copy_(_merged_forward(module, deltas)(x))
        return
    for delta, strength in deltas:
        if isinstance(delta.form, LowRank) and delta.magnitude is None:
            hidden = module.project(x, delta.form.down) * (strength * delta.scale)
            module.add_up_projection(output, hidden, delta.form.up)
        elif delta.form is not None:
            matrix = delta.matrix(module.dense_weight).to(x.dtype)
            output.add_(module.project(x, matrix), alpha=strength)
        if delta.bias is not None:
            output.add_(delta.bias.view(module.BIAS_SHAPE), alpha=strength)


def _forward_hook(
    spans: list[_RowSpan],
    batch_size: int,
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    output: Tensor,
) -> None:
    for start, stop, deltas in spans:
        # Some layers see each row of the batch as several.
        rows = slice(start * len(output) // batch_size, stop * len(output) // batch_size)
        _add_deltas(module, deltas, inputs[0][rows], output[rows])


class LoraManager:
    """Holds one placed module's LoRAs on its devices, and applies them for a pass at a time.

    `spare` is the memory that merged weights may take when the mode is `auto`.
    """

    def __init__(
        self, layer_configs: Mapping[nn.Module, LayerConfig], mode: LoraMode, spare: int
    ) -> None:
        self._layer_configs = layer_configs
        self._mode = mode
        self._spare = spare
        self._lock = threading.Lock()  # a pass on another stream may call `drop` at any time
        self._uploaded = WeakKeyDictionary[LoraPatch, dict[nn.Module, WeightDelta]]()
        self._in_use = WeakSet[LoraPatch]()
        # The LoRAs that every row of the latest pass had, and for how many passes that has held.
        self._shared: LoraPatches = ()
        self._shared_passes = 0
        self._merging: LoraPatches = ()  # set while a merge runs, which may run out of memory
        self._merged: LoraPatches = ()
        self._merged_forwards: dict[nn.Module, _Forward] = {}

    @contextmanager
    def applying(self, rows: Sequence[LoraPatches]) -> Iterator[None]:
        """Make the module apply each row's LoRAs inside this context."""
        with ExitStack() as undo:
            with self._lock:
                self._install(rows, undo)
            yield

    def drop(self) -> bool:
        """Free what can be made again, and say whether the same pass would now need less."""
        with self._lock:
            merged = self._merged or self._merging
            has_idle_uploads = len(self._uploaded) > len(self._in_use)
            has_idle_merge = merged not in ((), self._shared)
            self._forget_merged()
            self._merging = ()
            self._uploaded.clear()
            if merged:
                self._spare = 0  # so that `auto` does not merge again
        return has_idle_uploads or has_idle_merge or (bool(merged) and self._mode == "auto")

    def _install(self, rows: Sequence[LoraPatches], undo: ExitStack) -> None:
        """Give the layers their hooks or merged weights. They keep those whatever is dropped."""
        self._in_use = WeakSet(patch for row in rows for patch, _ in row)
        shared = rows[0] if len(set(rows)) == 1 else ()
        self._shared_passes = self._shared_passes + 1 if shared == self._shared else 1
        self._shared = shared
        if shared and shared != self._merged and self._should_merge(shared):
            self._merge(shared)
        if shared and shared == self._merged:
            for module, forward in self._merged_forwards.items():
                vars(module)["forward"] = forward
                undo.callback(vars(module).pop, "forward")
        else:
            for module, spans in self._row_spans(rows).items():
                hook = partial(_forward_hook, spans, len(rows))
                # It must run before an offloaded layer's own hook frees the weight.
                undo.enter_context(module.register_forward_hook(hook, prepend=True))

    def _should_merge(self, patches: LoraPatches) -> bool:
        if self._mode != "auto":
            return self._mode == "merged"
        layers = {each for patch, _ in patches for each in patch.deltas if isinstance(each, Layer)}
        size = sum(math.prod(each.shape) * each.config.storage.dtype.itemsize for each in layers)
        dense_and_resident = all(
            layer.stored_weight is None or layer.stored_weight.dense_and_resident
            for layer in layers
        )
        has_lasted = self._shared_passes >= _PASSES_BEFORE_MERGING
        return dense_and_resident and has_lasted and size <= self._spare

    def _merge(self, patches: LoraPatches) -> None:
        self._forget_merged()  # first, so that two merged copies are never alive
        self._merging = patches
        self._merged_forwards = {
            module: _merged_forward(module, deltas)
            for module, deltas in self._deltas_on_device(patches).items()
        }
        self._merged = patches
        self._merging = ()

    def _forget_merged(self) -> None:
        self._merged = ()
        self._merged_forwards = {}

    def _deltas_on_device(self, patches: LoraPatches) -> dict[nn.Module, _Deltas]:
        """Return the deltas of each layer, uploading those of a patch when it is first used."""
        by_module: dict[nn.Module, _Deltas] = {}
        for patch, strength in patches:
            if patch not in self._uploaded:
                self._uploaded[patch] = {
                    module: delta.moved(self._layer_configs[module].upload)
                    for module, delta in patch.deltas.items()
                }
            for module, delta in self._uploaded[patch].items():
                by_module.setdefault(module, []).append((delta, strength))
        return by_module

    def _row_spans(self, rows: Sequence[LoraPatches]) -> dict[nn.Module, list[_RowSpan]]:
        spans: dict[nn.Module, list[_RowSpan]] = {}
        start = 0
        for patches, equal_rows in groupby(rows):
            stop = start + len(list(equal_rows))
            for module, deltas in self._deltas_on_device(patches).items():
                spans.setdefault(module, []).append(_RowSpan(start, stop, deltas))
            start = stop
        return spans
