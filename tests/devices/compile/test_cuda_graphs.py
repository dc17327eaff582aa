import pytest
import torch

from devices import placement, runtime
from devices.compile import cuda_graphs
from devices.compile.cuda_graphs import CudaGraphRunner
from tests.support.drawing import CPU


class Imitation:
    """Like a CUDA graph, a replay reads the recorded inputs and overwrites the recorded outputs."""

    def __init__(self, error=0):
        self.recordings, self.replays, self.error = 0, 0, error

    def __call__(self, run):
        self.recordings += 1
        outputs = tuple(map(torch.zeros_like, run()))

        def replay():
            self.replays += 1
            outputs[0].copy_(run()[0] + self.error)

        return replay, outputs


def scale(x, factor):
    return (x * factor,)


def test_a_repeated_shape_is_replayed_and_each_caller_keeps_its_result():
    recorder = Imitation()
    graph_runner = CudaGraphRunner(scale, lambda: recorder, pytest.fail)
    inputs = [torch.full((2,), float(i)) for i in range(1, 6)]
    results = [graph_runner(x=x, factor=2) for x in inputs]
    assert [result[0].tolist() for result in results] == [[2 * i] * 2 for i in range(1, 6)]
    assert inputs[1].tolist() == [2, 2]
    assert (recorder.recordings, recorder.replays) == (1, 4)
    assert graph_runner(x=inputs[0], factor=3)[0].tolist() == [3, 3]


class Scale(torch.nn.Module):
    def forward(self, x, factor):
        return scale(x, factor)


def graphing_runtime(recorder, monkeypatch):
    monkeypatch.setattr(placement, "CudaGraphCapturer", lambda: recorder)
    opened = runtime.Runtime(CPU)
    opened.kernels["cuda_graphs"] = "on"
    return opened, placement.place(Scale(), [placement.DeviceAssignment(opened)], repeated=True)


def test_a_graph_that_disagrees_turns_graphs_off(monkeypatch):
    opened, run = graphing_runtime(recorder := Imitation(error=1), monkeypatch)
    assert [run(x=torch.ones(1), factor=f)[0].item() for f in (2, 2, 2, 3, 3)] == [2, 2, 2, 3, 3]
    assert recorder.recordings == 1 and opened.kernels["cuda_graphs"].startswith("off: differs")


def test_past_the_limit_all_graphs_and_their_recorder_go_together(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    recorders = []
    graph_runner = CudaGraphRunner(
        scale, lambda: recorders.append(Imitation()) or recorders[-1], pytest.fail
    )
    for size in (1, 1, 2, 2, 3, 3, 2):
        graph_runner(x=torch.ones(size), factor=2)
    assert [recorder.recordings for recorder in recorders] == [2, 2]


def test_a_shape_too_large_to_record_keeps_running_plainly():
    attempts = []

    def greedy(run):
        attempts.append(run)
        raise torch.OutOfMemoryError

    graph_runner = CudaGraphRunner(scale, lambda: greedy, pytest.fail)
    assert [graph_runner(x=torch.ones(1), factor=2)[0].item() for _ in range(4)] == [2] * 4
    assert len(attempts) == 1


def test_another_network_that_runs_out_of_memory_gets_the_graphs_memory(monkeypatch):
    opened, run = graphing_runtime(recorder := Imitation(), monkeypatch)
    failures = [torch.OutOfMemoryError()]

    class Decoder(torch.nn.Module):
        def forward(self):
            if failures:
                raise failures.pop()
            return (torch.ones(1),)

    for _ in range(2):
        run(x=torch.ones(1), factor=2)
    assert placement.place(Decoder(), [placement.DeviceAssignment(opened)])()[0] == 1
    run(x=torch.ones(1), factor=2)
    assert recorder.recordings == 2
