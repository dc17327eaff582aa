"""Guidance as lists of weighted rows."""

import pytest
import torch

from pipelines.generate.conditioning import Conditioning
from pipelines.generate.guidance import GuidanceRow, guidance_schedule, weighted_sum
from pipelines.tasks import PhotoMakerInput, SkipLayers
from tests.support.generation import demo_pipeline, task

SIGMAS = [8, 4, 2, 1, 0]
PROMPTS = [{"context": "prompt"}, {"context": "negative"}]


def described(conditioning, **fields):
    """Return, for each step, each row's inputs followed by its weight."""
    schedule = guidance_schedule(demo_pipeline(), task(**fields), conditioning, SIGMAS)
    return [[(*row.inputs.values(), row.weight) for row in step.rows] for step in schedule]


@pytest.mark.parametrize("weights", [(1.0,), (7.5, -6.5), (0.3, 2.0, -4.0), (torch.rand(5), 2.0)])
def test_any_weights_give_the_weighted_sum(weights):
    predictions = torch.randn(len(weights), 5, generator=torch.Generator().manual_seed(0))
    expected = sum(weight * each for weight, each in zip(weights, predictions, strict=True))
    rows = [GuidanceRow({}, weight) for weight in weights]
    torch.testing.assert_close(weighted_sum(rows, predictions), expected)


def test_skip_layer_guidance_adds_a_row_inside_its_window():
    slg = SkipLayers(scale=2, layers=(7, 8), start=0.1, end=0.7)
    plain = [("prompt", 4), ("negative", -3)]
    skipping = [("prompt", 6), ("negative", -3), ("prompt", (7, 8), -2)]
    steps = described(Conditioning(PROMPTS, ()), cfg_scale=4, slg=slg)
    assert steps == [plain, skipping, skipping, plain]


def test_photomaker_swaps_the_prompts_row_after_its_start():
    conditioning = Conditioning(PROMPTS[:1], (), with_identity={"context": "person"})
    steps = described(conditioning, cfg_scale=1, identity=PhotoMakerInput(None, (), start=0.25))
    assert steps == [[("prompt", 1)]] * 2 + [[("person", 1)]] * 2
