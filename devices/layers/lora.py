"""Applies adapters to a placed module, each row of a pass with its own. No weight is altered."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from devices.device import LoraMode
from devices.layers.deltas import LowRank, WeightDelta
from devices.layers.modules import Layer, LayerConfig

_PASSES_BEFORE_MERGING = 2  # jobs that take turns with other adapters never get this far


@dataclass(frozen=True, eq=False)
class LoraPatch:
    """One adapter's changes to the layers and norms of one placed module."""

    changes: Mapping[nn.Module, WeightDelta]
    alone: bool = False  # it changes a layer whose input does not keep the rows of a pass apart
    source: object = None  # by which another process can make the same one


LoraPatches = tuple[tuple[LoraPatch, float], ...]  # with their strengths
_Weighted = list[tuple[WeightDelta, float]]


def _weight(module: Any) -> Tensor:
    weight: Tensor = module.dense_weight() if isinstance(module, Layer) else module.weight
    return weight


def _changed(module: Any, changes: _Weighted) -> tuple[Tensor, Tensor | None]:
    """A disposable weight and bias."""
    base, bias = _weight(module), getattr(module, "bias", None)
    weight = base.float()
    for change, strength in changes:
        if change.form is not None:
            weight = weight.add(change.delta(lambda: base).view(base.shape), alpha=strength)
        if change.bias is not None:
            bias = (strength * change.bias + (0 if bias is None else bias)).to(base.dtype)
    return weight.to(base.dtype), bias


def _merged(module: nn.Module, changes: _Weighted) -> Callable[..., Tensor]:
    weight, bias = _changed(module, changes)
    if isinstance(module, Layer):
        return module.with_weight(weight, bias)
    twin = copy.copy(module)
    vars(twin).pop("forward", None)
    twin._parameters = {}
    twin.weight, twin.bias = weight, bias  # type: ignore[assignment]
    return twin.forward


def _add_rows(module: nn.Module, changes: _Weighted, x: Tensor, output: Tensor) -> None:
    if not isinstance(module, Layer):
        output.copy_(_merged(module, changes)(x))
        return
    for change, strength in changes:
        if isinstance(change.form, LowRank) and change.magnitude is None:
            narrow = module.project(x, change.form.down) * (strength * change.scale)
            module.add_expanded(output, narrow, change.form.up)
        elif change.form is not None:
            delta = change.delta(module.dense_weight).to(x.dtype)
            output.add_(module.project(x, delta), alpha=strength)
        if change.bias is not None:
            output.add_(change.bias.view(module.BIAS_SHAPE), alpha=strength)


class LoraManager:
    """`spare` is the memory that a merged copy may take when the mode is `auto`."""

    def __init__(
        self, kernels: Mapping[nn.Module, LayerConfig], mode: LoraMode, spare: int
    ) -> None:
        self._kernels, self._mode, self._spare = kernels, mode, spare
        self._uploaded = WeakKeyDictionary[LoraPatch, dict[nn.Module, WeightDelta]]()
        self._merged: tuple[LoraPatches, dict[nn.Module, Callable[..., Tensor]]] = (), {}
        self._merging: LoraPatches = ()
        self._in_use = WeakSet[LoraPatch]()
        self._streak: tuple[LoraPatches, int] = (), 0

    def drop(self) -> bool:
        """Free what can be made again, and say whether the same pass would now need less."""
        merged, self._merged = self._merged[0] or self._merging, ((), {})
        idle = len(self._uploaded) > len(self._in_use) or merged not in ((), self._streak[0])
        self._uploaded.clear()
        self._spare, self._merging = 0 if merged else self._spare, ()
        return idle or (bool(merged) and self._mode == "auto")

    def _on_device(self, patches: LoraPatches) -> dict[nn.Module, _Weighted]:
        found: dict[nn.Module, _Weighted] = {}
        for patch, strength in patches:
            if patch not in self._uploaded:
                changes = patch.changes.items()
                self._uploaded[patch] = {m: c.moved(self._kernels[m].upload) for m, c in changes}
            for module, change in self._uploaded[patch].items():
                found.setdefault(module, []).append((change, strength))
        return found

    def _merging_pays(self, patches: LoraPatches) -> bool:
        if self._mode != "auto":
            return self._mode == "merged"
        layers = {m for patch, _ in patches for m in patch.changes if isinstance(m, Layer)}
        size = sum(math.prod(each.shape) * each.kernels.storage.dtype.itemsize for each in layers)
        resident = all(layer.kept is None or layer.kept.dense_and_resident for layer in layers)
        return resident and size <= self._spare and self._streak[1] >= _PASSES_BEFORE_MERGING

    @contextmanager
    def applying(self, rows: Sequence[LoraPatches]) -> Iterator[None]:
        self._in_use = WeakSet(patch for row in rows for patch, _ in row)
        common = rows[0] if len(set(rows)) == 1 else ()
        self._streak = common, (self._streak[1] + 1 if common == self._streak[0] else 1)
        if common and common != self._merged[0] and self._merging_pays(common):
            self._merged, self._merging = ((), {}), common  # so that two copies are never alive
            self._merged = common, {m: _merged(m, c) for m, c in self._on_device(common).items()}
            self._merging = ()
        with ExitStack() as undo:
            if common and common == self._merged[0]:
                for module, forward in self._merged[1].items():
                    vars(module)["forward"] = forward
                    undo.callback(vars(module).pop, "forward")
            else:
                for module, runs in self._runs(rows).items():
                    hook = partial(self._add, runs, len(rows))
                    # Before a streamed layer's own hook lets its weight go.
                    undo.enter_context(module.register_forward_hook(hook, prepend=True))
            yield

    def _runs(
        self, rows: Sequence[LoraPatches]
    ) -> dict[nn.Module, list[tuple[int, int, _Weighted]]]:
        runs: dict[nn.Module, list[tuple[int, int, _Weighted]]] = {}
        stop = 0
        for patches, alike in groupby(rows):
            start, stop = stop, stop + len(list(alike))
            for module, changes in self._on_device(patches).items():
                runs.setdefault(module, []).append((start, stop, changes))
        return runs

    @staticmethod
    def _add(
        runs: list[tuple[int, int, _Weighted]],
        rows: int,
        module: nn.Module,
        inputs: tuple[Tensor, ...],
        output: Tensor,
    ) -> None:
        for start, stop, changes in runs:
            # Some layers see each row as several.
            mine = slice(start * len(output) // rows, stop * len(output) // rows)
            _add_rows(module, changes, inputs[0][mine], output[mine])
