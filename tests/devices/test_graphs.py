import pytest
import torch

from devices import graphs
from devices.graphs import Graphed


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
    graphed = Graphed(scale, recorder, pytest.fail)
    inputs = [torch.full((2,), float(i)) for i in range(1, 6)]
    results = [graphed(x=x, factor=2) for x in inputs]
    assert [result[0].tolist() for result in results] == [[2 * i] * 2 for i in range(1, 6)]
    assert inputs[1].tolist() == [2, 2]
    assert (recorder.recordings, recorder.replays) == (1, 4)
    assert graphed(x=inputs[0], factor=3)[0].tolist() == [3, 3]


def test_a_graph_that_disagrees_turns_graphs_off():
    recorder, reasons = Imitation(error=1), []
    graphed = Graphed(scale, recorder, reasons.append)
    assert [graphed(x=torch.ones(1), factor=2)[0].item() for _ in range(4)] == [2] * 4
    assert recorder.recordings == len(reasons) == 1


def test_the_least_recently_used_graph_is_dropped(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    recorder = Imitation()
    graphed = Graphed(scale, recorder, pytest.fail)
    for size in (1, 1, 2, 2, 1, 3, 3, 1):
        graphed(x=torch.ones(size), factor=2)
    assert recorder.recordings == 3
    for size in (2, 2):
        graphed(x=torch.ones(size), factor=2)
    assert recorder.recordings == 4
