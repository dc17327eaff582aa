"""CUDA graphs: a forward pass recorded once per input shape, then replayed in one launch."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from devices.checks import require_close

Outputs = tuple[Tensor, ...]
Replay = Callable[[], None]
Recorder = Callable[[Callable[[], Outputs]], tuple[Replay, Outputs]]

MAX_GRAPHS = 24


class CudaRecorder:
    """Graphs share one memory pool, so a replay's outputs must be copied before the next."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, run: Callable[[], Outputs]) -> tuple[Replay, Outputs]:
        # Libraries allocate their workspaces on a stream's first use, which a capture forbids.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads keep driving other cards meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = run()
        return graph.replay, outputs


@dataclass(frozen=True)
class _Graph:
    inputs: dict[str, Any]
    replay: Replay
    outputs: Outputs


class Graphed:
    """Runs a new shape plainly, records it when it comes again, and replays it from then on."""

    def __init__(
        self,
        forward: Callable[..., Outputs],
        record: Recorder,
        give_up: Callable[[Exception], None],
    ) -> None:
        self._forward, self._give_up = forward, give_up
        self._record: Recorder | None = record
        self._graphs: OrderedDict[Hashable, _Graph | None] = OrderedDict()

    def __call__(self, **inputs: Any) -> Outputs:
        if self._record is None:
            return self._forward(**inputs)
        key = tuple((k, v.shape if isinstance(v, Tensor) else v) for k, v in inputs.items())
        seen = key in self._graphs
        graph = self._graphs.setdefault(key, None)
        self._graphs.move_to_end(key)
        if graph is not None:
            for name, value in inputs.items():
                if isinstance(value, Tensor):
                    graph.inputs[name].copy_(value)
            graph.replay()
            return tuple(output.clone() for output in graph.outputs)
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)
        plain = self._forward(**inputs)
        if seen and all(output.isfinite().all() for output in plain):
            try:
                self._graphs[key] = self._capture(self._record, inputs, plain)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._record = None
                self._graphs.clear()
                self._give_up(error)
        return plain

    def _capture(self, record: Recorder, inputs: dict[str, Any], plain: Outputs) -> _Graph:
        fixed = {k: v.clone() if isinstance(v, Tensor) else v for k, v in inputs.items()}
        replay, outputs = record(lambda: self._forward(**fixed))
        replay()
        for replayed, expected in zip(outputs, plain, strict=True):
            require_close(replayed, expected, expected.dtype)
        return _Graph(fixed, replay, outputs)
