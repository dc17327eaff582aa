"""CUDA graphs: a forward pass recorded once per input shape, then replayed in one launch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from devices.kernels.compare import require_close

Outputs = tuple[Tensor, ...]
Replay = Callable[[], None]
Capturer = Callable[[Callable[[], Outputs]], tuple[Replay, Outputs]]

MAX_GRAPHS = 64
_SHAPES_REMEMBERED = 4096


def shapes_of(inputs: dict[str, Any]) -> Hashable:
    return tuple((k, v.shape if isinstance(v, Tensor) else v) for k, v in inputs.items())


def padded_batch_size(rows: int) -> int:
    """The batch size that so many rows are padded to. Guided rows come in pairs, and lose least."""
    step = 1 if rows <= 4 else 2 if rows <= 16 else 4 if rows <= 32 else 8
    return -(-rows // step) * step


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """torch hands out 32 streams in turn, so a new one may be one that another thread is using."""
    return torch.cuda.Stream(device)


class CudaGraphCapturer:
    """Graphs share one memory pool, so a replay's outputs must be copied before the next."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capture_stream(torch.cuda.current_device())

    def __call__(self, run: Callable[[], Outputs]) -> tuple[Replay, Outputs]:
        # Libraries allocate their workspaces on a stream's first use, which a capture forbids.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads keep driving other cards meanwhile.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        with (
            torch.cuda.stream(self._stream),
            capture,
        ):  # a failed capture does not restore the stream
            outputs = run()
        return graph.replay, outputs


@dataclass(frozen=True)
class _Graph:
    inputs: dict[str, Any]
    replay: Replay
    outputs: Outputs


class CudaGraphRunner:
    """Runs a new shape plainly, records it when it comes again, and replays it from then on."""

    def __init__(
        self,
        forward: Callable[..., Outputs],
        new_recorder: Callable[[], Capturer],
        give_up: Callable[[Exception], None],
    ) -> None:
        self._forward, self._new_recorder, self._give_up = forward, new_recorder, give_up
        self._record: Capturer | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._recordable: dict[Hashable, bool] = {}  # the shapes seen so far

    def drop(self) -> bool:
        """Free the graphs, and say whether there were any.

        They go all together: destroying one frees the cuBLAS workspace that the others still use.
        """
        had_any = bool(self._graphs)
        self._graphs, self._record = {}, None
        return had_any

    def __call__(self, **inputs: Any) -> Outputs:
        key = shapes_of(inputs)
        if graph := self._graphs.get(key):
            for name, value in inputs.items():
                if isinstance(value, Tensor):
                    graph.inputs[name].copy_(value)
            graph.replay()
            return tuple(output.clone() for output in graph.outputs)
        plain = self._forward(**inputs)
        if key not in self._recordable:
            if len(self._recordable) >= _SHAPES_REMEMBERED:
                self._recordable.clear()
            self._recordable[key] = True
        elif self._recordable[key] and all(output.isfinite().all() for output in plain):
            if len(self._graphs) >= MAX_GRAPHS:
                self.drop()
            try:
                self._graphs[key] = self._capture(inputs, plain)
            except Exception as error:
                self.drop()
                self._recordable[key] = False
                if not isinstance(error, torch.OutOfMemoryError):
                    self._give_up(error)
        return plain

    def _capture(self, inputs: dict[str, Any], plain: Outputs) -> _Graph:
        record = self._record = self._record or self._new_recorder()
        fixed = {k: v.clone() if isinstance(v, Tensor) else v for k, v in inputs.items()}
        replay, outputs = record(lambda: self._forward(**fixed))
        replay()
        for replayed, expected in zip(outputs, plain, strict=True):
            require_close(replayed, expected, expected.dtype)
        return _Graph(fixed, replay, outputs)
