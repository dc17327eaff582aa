"""A task, as work for the engine."""

from PIL import Image

from pipelines.calls import Work
from pipelines.catalog.compression import compress
from pipelines.catalog.tasks import LANCZOS, Drawing, Filming, Picture, Task
from pipelines.drawing import draw
from pipelines.filming import film
from pipelines.pipeline import Pipeline
from pipelines.previews import Report, Watcher
from pipelines.upscaling import enlarge
from pipelines.videos import compress_video


def perform(pipeline: Pipeline, task: Task, report: Report | None = None) -> Work[Picture]:
    if isinstance(task, Filming):
        frames = yield from film(pipeline, task, Watcher(report))
        return Picture(compress_video(frames, task.fps, task.output), *frames[0].size)
    if isinstance(task, Drawing):
        picture = yield from draw(pipeline, task, report)
    else:
        upscaler = None if task.upscaler == LANCZOS else pipeline.upscaler
        source, size = Image.fromarray(task.image), (task.width, task.height)
        picture = yield from enlarge(upscaler, source, size, task.repeats)
    return Picture(compress(picture, task.output), *picture.size)
