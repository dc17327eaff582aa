from dataclasses import replace

from devices.errors import OutOfMemoryError
from pipelines.engine.engine import Engine
from pipelines.generate.dispatch import run_task
from pipelines.warning_log import collect_warnings, warn
from tests.support.generation import Recorder, demo_pipeline, task


def test_warnings_are_distinct_and_bounded():
    with collect_warnings() as warnings:
        for number in range(1000):
            warn("again")
            warn(f"{number} " + "x" * 10_000)
    assert warnings.count("again") == 1 and warnings[-1] == "further warnings were left out"
    assert sum(map(len, warnings)) < 30_000


def test_a_warning_that_nothing_collects_is_logged_on_one_line(caplog):
    warn("first\nsecond")
    assert caplog.messages == [r"'first\nsecond'"]


def test_a_tasks_warning_reaches_its_own_result_only():
    pipeline = demo_pipeline()

    def decode(tile):
        if tile.shape[-1] > 16:
            raise OutOfMemoryError
        return pipeline.vae_decode.run(tile=tile)

    cramped = replace(pipeline, vae_decode=replace(pipeline.vae_decode, run=decode))
    cramped = replace(cramped, max_native_size=None)
    recorder = Recorder()
    engine = Engine(recorder)
    engine.submit("large", run_task(cramped, task(width=160, steps=1)))
    engine.submit("small", run_task(cramped, task(steps=1)))
    results = recorder.wait(2)
    engine.close()
    assert results["small"].warnings == ()
    [warning] = results["large"].warnings
    assert "tiles" in warning
