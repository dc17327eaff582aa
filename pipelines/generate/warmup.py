"""Runs a pipeline at the sizes that it will serve, so that no request waits for a compiler."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

from devices.compile.cuda_graphs import padded_batch_size
from devices.errors import OutOfMemoryError
from devices.runner import ModelRunner
from pipelines.engine.calls import ForwardCall, Work, run_alone, run_batch
from pipelines.errors import NotFiniteError
from pipelines.generate.dispatch import run_task
from pipelines.loading.pipeline import Pipeline
from pipelines.media.images import Size
from pipelines.tasks import ImageTask

log = logging.getLogger(__name__)


def default_size(pipeline: Pipeline) -> Size:
    """Return the size of a request that names none."""
    model = pipeline.model
    side = min(model.default_size, model.longest_side or model.default_size)
    return side, side


def _denoiser_calls(pipeline: Pipeline, size: Size) -> list[ForwardCall]:
    """Generate an image in one step, and return the calls that it made to the denoiser."""
    defaults = pipeline.model.defaults
    width, height = size
    task = ImageTask(
        prompt="",
        width=width,
        height=height,
        steps=1,
        cfg_scale=defaults.cfg_scale,
        guidance=defaults.guidance,
        sampler="euler",
        scheduler="discrete",
        seed=0,
    )
    recorded: list[ForwardCall] = []

    def run_and_record() -> Work[None]:
        work = run_task(pipeline, task)
        try:
            calls = next(work)
            while True:
                recorded.extend(call for call in calls if call.stage is pipeline.diffusion)
                outputs = yield calls
                calls = work.send(outputs)
        except StopIteration:
            return

    run_alone(run_and_record())
    return recorded


def _warm_up_batches(calls: Sequence[ForwardCall], images: int) -> None:
    """Run every batch size that up to so many images, each with these calls, may be padded to."""
    call = calls[0]
    max_rows = min(len(calls) * images, max(1, int(1 / call.batch_cost)))
    batch_sizes = {padded_batch_size(rows) for rows in range(1, max_rows + 1)}
    # The largest go first, so that the graphs of the others fit in their memory.
    for rows in sorted(batch_sizes, reverse=True):
        try:
            for _ in range(2):  # a graph is captured when a shape comes for the second time
                run_batch([call] * rows)
        except OutOfMemoryError:
            log.info("A pass of %d rows does not fit", rows)


def warm_up(pipeline: Pipeline, sizes: Sequence[Size], images: int, *, compiling: bool) -> None:
    """Generate at each size, and capture graphs for batches of up to so many images."""
    runner = pipeline.diffusion.run
    compiler = None
    depends_on_batch_size = False
    if isinstance(runner, ModelRunner):
        depends_on_batch_size = bool(runner.graph_runner or runner.compiled)
        if compiling and runner.runtime.uses("compile"):
            compiler = runner.runtime.compiler
    with compiler.warm_up() if compiler else nullcontext():
        for size in sizes:
            log.info("%s for %dx%d", "Compiling" if compiler else "Warming up", *size)
            try:
                calls = _denoiser_calls(pipeline, size)
                if depends_on_batch_size:
                    _warm_up_batches(calls, images)
            except (OutOfMemoryError, NotFiniteError) as error:  # other requests may still succeed
                log.warning("Warm-up at %dx%d failed: %s", *size, error)
