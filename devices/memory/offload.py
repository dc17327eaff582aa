"""Brings a module's weights to its device block by block, while the block before computes."""

from collections.abc import Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

from torch import nn

from devices.device import streamed_block_limit
from devices.layers.modules import Layer
from devices.layers.weight import StoredWeight
from devices.runtime import Runtime


@dataclass(eq=False)
class _Block:
    weights: list[StoredWeight]
    follower: "_Block | None" = None  # the block that ran after it last time
    stays: bool = False

    def drop(self) -> None:
        for weight in self.weights:
            weight.drop()


def _weights(module: nn.Module, leave: Container[nn.Module]) -> list[StoredWeight]:
    if module in leave:
        return []
    if isinstance(module, Layer):
        return [module.kept] if module.kept else []
    return [weight for child in module.children() for weight in _weights(child, leave)]


def _size(weights: list[StoredWeight]) -> int:
    return sum(weight.stored.nbytes for weight in weights)


def _blocks(
    module: nn.Module, limit: int, leave: Container[nn.Module]
) -> Iterator[tuple[nn.Module, list[StoredWeight]]]:
    """The largest callable parts within the limit. A single layer may exceed it."""
    if not (weights := _weights(module, leave)):
        return
    called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    if isinstance(module, Layer) or (called and _size(weights) <= limit):
        yield module, weights
    else:
        for child in module.children():
            yield from _blocks(child, limit, leave)


class BlockOffloader:
    """Beside the `kept` bytes, at most two blocks are on the device."""

    def __init__(
        self, module: nn.Module, runtime: Runtime, kept: int, leave: Container[nn.Module] = ()
    ) -> None:
        self._backend, self._device = runtime.backend, runtime.device
        self._loader = ThreadPoolExecutor(1, "prefetch")
        self._ahead: tuple[_Block, Future[None]] | None = None
        self._last: _Block | None = None
        self._staying: list[_Block] = []
        limit = streamed_block_limit(_size(_weights(module, leave)))
        for part, weights in _blocks(module, limit, leave):
            block = _Block(weights, stays=_size(weights) <= kept)
            part.register_forward_pre_hook(partial(self._enter, block))
            part.register_forward_hook(partial(self._leave, block), always_call=True)
            if block.stays:
                kept -= _size(weights)
                self._load(block)
                self._staying.append(block)
            else:
                self._follow(block)  # the order of declaration is the first guess
        self._last = None

    def drop(self) -> bool:
        """A larger picture needs the room, so a quarter of the kept blocks are streamed instead."""
        leaving = self._staying[len(self._staying) * 3 // 4 :]
        del self._staying[len(self._staying) * 3 // 4 :]
        for block in leaving:
            block.stays = False
            block.drop()
        return bool(leaving)

    def _follow(self, block: _Block) -> None:
        if self._last is not None:
            self._last.follower = block
        self._last = block

    def _load(self, block: _Block) -> None:
        with self._backend.copying(self._device):
            for weight in block.weights:
                weight.load()

    def _enter(self, block: _Block, *_: object) -> None:
        if block.stays:
            return
        if self._ahead is not None and self._ahead[0] is block:
            loading, self._ahead = self._ahead[1], None
            loading.result()
        else:
            self._discard_prefetched()
            self._load(block)
        self._follow(block)
        if block.follower and block.follower is not block and self._backend.threads_may_overlap:
            self._ahead = block.follower, self._loader.submit(self._load, block.follower)

    def _leave(self, block: _Block, *_: object) -> None:
        if not block.stays:
            # Or the next copy could land in memory that a queued kernel still reads.
            self._backend.finish(self._device)
            block.drop()

    def _discard_prefetched(self) -> None:
        if self._ahead is not None:
            (block, loading), self._ahead = self._ahead, None
            wait([loading])
            block.drop()

    def end_pass(self) -> None:
        self._discard_prefetched()
        self._last = None
