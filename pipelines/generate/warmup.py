"""Shows a pipeline the sizes that it will draw, so that no request waits for a compiler."""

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
    model = pipeline.model
    side = min(model.default_size, model.longest_side or model.default_size)
    return side, side


def _denoiser_calls(pipeline: Pipeline, size: Size) -> list[ForwardCall]:
    """Draws one step, and returns its rows."""
    defaults, found = pipeline.model.defaults, list[ForwardCall]()
    task = ImageTask(
        prompt="",
        width=size[0],
        height=size[1],
        steps=1,
        cfg_scale=defaults.cfg_scale,
        guidance=defaults.guidance,
        sampler="euler",
        scheduler="discrete",
        seed=0,
    )

    def listening() -> Work[None]:
        work = run_task(pipeline, task)
        try:
            calls = next(work)
            while True:
                found.extend(call for call in calls if call.stage is pipeline.diffusion)
                calls = work.send((yield calls))
        except StopIteration:
            return

    run_alone(listening())
    return found


def warm_up(pipeline: Pipeline, sizes: Sequence[Size], pictures: int, *, compiling: bool) -> None:
    """Each size is drawn, and recorded for every batch of up to that many pictures."""
    runner = pipeline.diffusion.run
    runtime = runner.runtime if isinstance(runner, ModelRunner) else None
    batches = isinstance(runner, ModelRunner) and bool(runner.graph_runner or runner.compiled)
    compiler = runtime.compiler if runtime and compiling and runtime.uses("compile") else None
    with compiler.warm_up() if compiler else nullcontext():
        for size in sizes:
            log.info("%s for %dx%d", "Compiling" if compiler else "Warming up", *size)
            try:
                calls = _denoiser_calls(pipeline, size)
                most = min(len(calls) * pictures, max(1, int(1 / calls[0].batch_cost))) * batches
                # The largest go first, so that the graphs of the others fit in their memory.
                for rows in sorted(
                    {padded_batch_size(count + 1) for count in range(most)}, reverse=True
                ):
                    _repeat(calls[0], rows)
            except (OutOfMemoryError, NotFiniteError) as error:  # other requests may still succeed
                log.warning("Warm-up at %dx%d failed: %s", *size, error)


def _repeat(call: ForwardCall, rows: int) -> None:
    try:
        for _ in range(2):  # a shape is recorded when it comes again
            run_batch([call] * rows)
    except OutOfMemoryError:
        log.info("A pass of %d rows does not fit", rows)
