"""Release 1's classes in `pipelines` behave as they did."""

from dataclasses import replace
from pkgutil import resolve_name

import pytest
import torch

from tests.support.generation import task

pytestmark = pytest.mark.filterwarnings("ignore::devices.legacy.LegacyNameWarning")


def old(path):
    return resolve_name(f"pipelines.{path}")


def test_a_stage_pads_contexts_unless_told_not_to():
    def run(latent, context, context_mask=None):
        return (context_mask,)

    def calls(stage):
        inputs = [{"latent": torch.zeros(1, 4), "context": torch.zeros(1, n, 2)} for n in (77, 154)]
        return [old("calls:Call")(stage, each) for each in inputs]

    short, long = calls(old("calls:Stage")("net", "cpu", run))
    masks = old("calls:run_together")([short, long])
    assert [mask.sum() for (mask,) in masks] == [77, 154] and short.size == 4
    short, long = calls(old("calls:Stage")("net", "cpu", run, masks_text=False))
    assert short.key != long.key
    assert replace(short, inputs={"tokens": torch.zeros(1, 77)}).size == 77


def test_a_filming_is_not_a_drawing():
    drawing, filming = old("catalog.tasks:Drawing"), old("catalog.tasks:Filming")
    video = filming(width=64, height=64, steps=1, cfg_scale=1, sampler="euler", seed=0)
    assert drawing(**vars(task())) == task() and isinstance(task(), drawing)
    assert not isinstance(video, drawing) and not isinstance(task(), filming)


def test_a_familys_flat_facts_can_be_read_and_replaced():
    families = old("catalog.families:FAMILIES")
    changed = replace(families["sd3"], latent_scale=2.0, skips_layers=False)
    assert (changed.latent_format.scale, changed.latent_shift) == (2.0, 0.0609)
    assert not changed.supports("slg") and changed.naming == "sd3"
    assert not families["flux"].masks_text and families["chroma"].masks_text
