"""Release 1's functions for admitting a request still do their work."""

import io
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
from PIL import Image

from pipelines.errors import BadInputError
from pipelines.request.params import Txt2Img
from server.admission import admit
from server.api.compat.a1111.schemas import ControlUnit
from server.config.settings import Settings
from server.pool import supervisor
from server.registry.served_model import find_models
from tests.support.generation import photo, saved


@pytest.fixture(scope="module")
def demo():
    return find_models(Settings())


def test_steering_adds_the_loras_of_a_prompt(demo):
    steering = import_module("server.api.steering")
    [plain] = admit(Txt2Img(prompt="a circle"), demo).tasks
    request = Txt2Img(prompt="a circle <lora:hollow:0.5>")
    prompt, named = steering.untagged(request=request)
    task = steering.steer(plain, request, named, offer=demo)
    assert prompt == "a circle"
    assert steering.steering_used(task)["loras"] == [
        {"name": "hollow", "weight": 0.5, "text_weight": 0.5}
    ]


def test_suitability_refuses_what_the_model_cannot_do(demo):
    suitability = import_module("server.api.suitability")
    suitability.check_options(Txt2Img(prompt="", eta=1), "ddim", demo.model)
    with pytest.raises(BadInputError, match="eta: is only for"):
        suitability.check_options(Txt2Img(prompt="", eta=1), "heun", demo.model)
    with pytest.raises(BadInputError, match="weights must be between"):
        suitability.check_prompt("prompt", "(a:1000)", offer=demo)


def test_an_upscaler_is_found_among_further_names(demo):
    enlarging = import_module("server.api.enlarging")
    found = enlarging.find_upscaler("upscaler", "Latent", offer=demo, more=["latent"])
    assert found == enlarging.Enlarger("latent")


def test_the_dialects_helpers(demo):
    common = import_module("server.dialects.common")
    assert common.rounded(70, offer=demo) == 64
    common.refuse_changed({"tiling": "false"}, {"tiling": (0,)})
    with pytest.raises(BadInputError, match=r"options\.tiling"):
        common.refuse_changed({"tiling": True}, {"tiling": (0,)}, "options.")

    scripts = import_module("server.dialects.a1111.scripts")
    unit = ControlUnit(model="edges", image=saved(photo()))
    fields = scripts.control(0, unit, (32, 16), hires=False, framed=None, offer=demo)
    assert Image.open(io.BytesIO(fields["image"])).size == (32, 16)
    assert (fields["preprocessor"], fields["thresholds"]) == ("none", [100, 200])


def test_a_patch_of_an_old_name_reaches_the_new_one_and_is_undone():
    original = supervisor.ChildProcess
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor, "Child", "outer")
        with mock.patch.object(supervisor, "Child", "inner"):
            assert supervisor.ChildProcess == "inner"
        assert supervisor.ChildProcess == "outer"
    assert supervisor.ChildProcess is original


@pytest.mark.parametrize("takes_jobs", [True, False])
def test_a_keeper_takes_a_stand_in_for_the_pool(takes_jobs):
    pool = SimpleNamespace(queue=[], takes_jobs=takes_jobs, closed=False)
    keeper = import_module("server.jobs.keeper").Keeper(mock.Mock(), pool, Settings(), mock.Mock())
    assert keeper._can_take_over("a") == takes_jobs
