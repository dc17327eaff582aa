"""Captures a forward pass as a CUDA graph for each input shape, and replays it in one launch."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from devices.kernels.compare import require_close

Outputs = tuple[Tensor, ...]
Replay = Callable[[], None]
# Captures a pass. It returns the function that replays it, and the tensors that a replay fills.
Capturer = Callable[[Callable[[], Outputs]], tuple[Replay, Outputs]]

MAX_GRAPHS = 64
_MAX_SIGNATURES = 4096


def input_signature(inputs: dict[str, Any]) -> Hashable:
    """Return what a graph is fixed to: each tensor's shape, and every other input's value."""
    return tuple(
        (name, value.shape if isinstance(value, Tensor) else value)
        for name, value in inputs.items()
    )


def padded_batch_size(rows: int) -> int:
    """Round a batch size up to one of the few that have a graph.

    The sizes above 4 are even, because classifier-free guidance sends rows in pairs.
    """
    if rows <= 4:
        return rows
    if rows <= 16:
        multiple = 2
    elif rows <= 32:
        multiple = 4
    else:
        multiple = 8
    return math.ceil(rows / multiple) * multiple


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Return a device's one stream for captures.

    torch hands out 32 streams in turn, so a new one may be one that another thread is using.
    """
    return torch.cuda.Stream(device)


class CudaGraphCapturer:
    """Captures graphs in one memory pool, so a replay's outputs must be copied before the next."""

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
        # "thread_local" lets other threads keep driving other GPUs meanwhile.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        # The outer context restores the stream, which a failed capture does not.
        with torch.cuda.stream(self._stream), capture:
            outputs = run()
        return graph.replay, outputs


@dataclass(frozen=True)
class _Graph:
    """A captured pass, with the static tensors that it reads and writes."""

    inputs: dict[str, Any]
    replay: Replay
    outputs: Outputs

    def run(self, inputs: dict[str, Any]) -> Outputs:
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                self.inputs[name].copy_(value)
        self.replay()
        return tuple(output.clone() for output in self.outputs)


class CudaGraphRunner:
    """Runs a new input shape eagerly, captures it when it comes again, and then replays it."""

    def __init__(
        self,
        forward: Callable[..., Outputs],
        new_capturer: Callable[[], Capturer],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._forward = forward
        self._new_capturer = new_capturer
        self._on_failure = on_failure
        self._capturer: Capturer | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._capturable: dict[Hashable, bool] = {}  # every signature seen so far

    def __call__(self, **inputs: Any) -> Outputs:
        signature = input_signature(inputs)
        if signature in self._graphs:
            return self._graphs[signature].run(inputs)
        eager = self._forward(**inputs)
        if signature not in self._capturable:
            if len(self._capturable) >= _MAX_SIGNATURES:
                self._capturable.clear()
            self._capturable[signature] = True
        elif self._capturable[signature] and all(output.isfinite().all() for output in eager):
            self._try_capture(signature, inputs, eager)
        return eager

    def drop(self) -> bool:
        """Free the graphs, and say whether there were any.

        They go all together: destroying one frees the cuBLAS workspace that the others still use.
        """
        had_graphs = bool(self._graphs)
        self._graphs = {}
        self._capturer = None
        return had_graphs

    def _try_capture(self, signature: Hashable, inputs: dict[str, Any], eager: Outputs) -> None:
        if len(self._graphs) >= MAX_GRAPHS:
            self.drop()
        try:
            self._graphs[signature] = self._capture(inputs, eager)
        except Exception as error:
            self.drop()
            self._capturable[signature] = False
            if not isinstance(error, torch.OutOfMemoryError):
                self._on_failure(error)

    def _capture(self, inputs: dict[str, Any], eager: Outputs) -> _Graph:
        """Capture a pass, and check that its replay gives the eager outputs."""
        if self._capturer is None:
            self._capturer = self._new_capturer()
        static_inputs = {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }
        replay, outputs = self._capturer(lambda: self._forward(**static_inputs))
        replay()
        for replayed, expected in zip(outputs, eager, strict=True):
            require_close(replayed, expected, expected.dtype)
        return _Graph(static_inputs, replay, outputs)
