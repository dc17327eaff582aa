"""Brings a module's weights to its device block by block, while the block before computes."""

from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import nn

from devices.device import streamed_block_limit
from devices.layers import Layer
from devices.storage import Weight


@dataclass(eq=False)
class _Block:
    weights: list[Weight]
    follower: "_Block | None" = None  # the block that ran after it last time

    def drop(self) -> None:
        for weight in self.weights:
            weight.drop()


def _weights(module: nn.Module, leave: Container[nn.Module]) -> list[Weight]:
    if module in leave:
        return []
    if isinstance(module, Layer):
        return [module.kept] if module.kept else []
    return [weight for child in module.children() for weight in _weights(child, leave)]


def _size(weights: list[Weight]) -> int:
    return sum(weight.stored.nbytes for weight in weights)


def _blocks(
    module: nn.Module, limit: int, leave: Container[nn.Module]
) -> Iterator[tuple[nn.Module, list[Weight]]]:
    """The largest callable parts within the limit. A single layer may exceed it."""
    if not (weights := _weights(module, leave)):
        return
    called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    if isinstance(module, Layer) or (called and _size(weights) <= limit):
        yield module, weights
    else:
        for child in module.children():
            yield from _blocks(child, limit, leave)


class Streamer:
    """Beside the `kept` bytes that stay for good, at most two blocks are on the device."""

    def __init__(
        self,
        module: nn.Module,
        kept: int,
        copying: Callable[[], AbstractContextManager[object]],
        finish: Callable[[], None],
        leave: Container[nn.Module] = (),
    ) -> None:
        self._copying, self._finish = copying, finish
        self._loader = ThreadPoolExecutor(1, "prefetch")
        self._ahead: tuple[_Block, Future[None]] | None = None
        self._last: _Block | None = None
        limit = streamed_block_limit(_size(_weights(module, leave)))
        for part, weights in _blocks(module, limit, leave):
            if _size(weights) <= kept:
                kept -= _size(weights)
                self._load(_Block(weights))
            else:
                self._stream(part, _Block(weights))
        self._last = None

    def _stream(self, part: nn.Module, block: _Block) -> None:
        part.register_forward_pre_hook(lambda *_: self._enter(block))
        part.register_forward_hook(lambda *_: self._leave(block), always_call=True)
        self._follow(block)  # the order of declaration is the first guess

    def _follow(self, block: _Block) -> None:
        if self._last is not None:
            self._last.follower = block
        self._last = block

    def _load(self, block: _Block) -> None:
        with self._copying():
            for weight in block.weights:
                weight.load()

    def _enter(self, block: _Block) -> None:
        if self._ahead is not None and self._ahead[0] is block:
            loading, self._ahead = self._ahead[1], None
            loading.result()
        else:
            self._discard_prefetched()
            self._load(block)
        self._follow(block)
        if block.follower not in (None, block):
            assert block.follower is not None
            self._ahead = block.follower, self._loader.submit(self._load, block.follower)

    def _leave(self, block: _Block) -> None:
        self._finish()  # or the next copy could land in memory that a queued kernel still reads
        block.drop()

    def _discard_prefetched(self) -> None:
        if self._ahead is not None:
            (block, loading), self._ahead = self._ahead, None
            wait([loading])
            block.drop()

    def end_pass(self) -> None:
        self._discard_prefetched()
        self._last = None
