import pytest

from benchmarks.reference import psnr
from devices.discovery import discover
from pipelines.catalog import demo
from pipelines.catalog.identify import identify
from tests.support.drawing import SAME, demo_pipeline, draw, load, task

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("precision", "floor"), [("fp32", SAME), ("fp16", 30), ("bf16", 25)])
def test_the_tuned_gpu_path_draws_the_cpus_picture(precision, floor):
    pipeline = load(identify(demo.FOLDER), device=discover().devices[0], precision_name=precision)
    for work in (task(), task(prompt="a blue square", seed=2), task(prompt="a green BREAK square")):
        assert psnr(draw(pipeline, work), draw(demo_pipeline(), work)) >= floor
    assert set(pipeline.diffusion.run.runtime.kernels.values()) == {"on"}
