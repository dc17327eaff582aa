"""Runs one module on several devices, each of which holds a run of its blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def partition_blocks(sizes: Sequence[int], rest: int, shares: Sequence[float]) -> list[range]:
    """Each device's blocks, at least one. The first device also holds the `rest` bytes."""
    ends = list(accumulate(sizes, initial=rest))
    cuts = [0]
    for index, share in enumerate(accumulate(shares[:-1]), 1):
        wanted = ends[-1] * share / sum(shares)
        allowed = range(cuts[-1] + 1, len(sizes) - (len(shares) - index) + 1)
        cuts.append(min(allowed, key=lambda cut: abs(ends[cut] - wanted)))
    return list(map(range, cuts, [*cuts[1:], len(sizes)]))


@dataclass(frozen=True, eq=False)
class DeviceTransfer:
    """A device's way in and out, for tensors of any dtype."""

    upload: Callable[[Tensor], Tensor]
    download: Callable[[Tensor], Tensor]


def _whereabouts(tensor: Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.device, getattr(tensor, "session", None)  # as OpenCL's have


def _called_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _called_children(child)
        else:
            yield child


class TransferHooks:
    """Each part of a network fetches its inputs from wherever they are, through the host.

    Outputs stay where they were computed, so a run of blocks costs one crossing. This holds as
    long as the network itself only hands tensors on between its blocks. While it is `mixing`,
    every block's outputs go home.
    """

    def __init__(
        self,
        network: nn.Module,
        home: DeviceTransfer,
        away: dict[nn.Module, DeviceTransfer],
        mixing: Callable[[], bool],
    ) -> None:
        ports = dict.fromkeys([home, *away.values()])
        self._ports = {_whereabouts(port.upload(torch.zeros(1))): port for port in ports}
        self._copies: dict[tuple[int, DeviceTransfer], tuple[Tensor, Tensor]] = {}
        for part in _called_children(network):
            hook = partial(self._fetch, away.get(part, home))
            part.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
        for block in away:
            block.register_forward_hook(
                lambda part, _, output: self._fetch(home, part, output)[0] if mixing() else None
            )

    def _fetch(self, port: DeviceTransfer, part: nn.Module, *arguments: Any) -> Any:
        # Every block takes the same embeddings and tables, so the last one's copies are reused.
        earlier, self._copies = self._copies, {}

        def fetch(tensor: Tensor) -> Tensor:
            source, key = self._ports.get(_whereabouts(tensor)), (id(tensor), port)
            if source is port:
                return tensor
            if key not in earlier:
                earlier[key] = tensor, port.upload(source.download(tensor) if source else tensor)
            self._copies[key] = earlier[key]
            return earlier[key][1]

        return tree_map_only(Tensor, fetch, arguments)

    def end_pass(self) -> None:
        self._copies = {}
