"""A task, as work for the engine."""

from PIL import Image

from pipelines.calls import Work
from pipelines.catalog.compression import compress
from pipelines.catalog.tasks import Drawing, Filming, Picture, Task
from pipelines.drawing import draw
from pipelines.filming import film
from pipelines.pictures import laid_onto
from pipelines.pipeline import Pipeline
from pipelines.previews import Report, Watcher
from pipelines.upscaling import chosen, enlarge
from pipelines.videos import compress_video


def perform(pipeline: Pipeline, task: Task, report: Report | None = None) -> Work[Picture]:
    if isinstance(task, Filming):
        frames = yield from film(pipeline, task, Watcher(report))
        return Picture(compress_video(frames, task.fps, task.output), *frames[0].size)
    if isinstance(task, Drawing):
        picture = yield from draw(pipeline, task, report)
    else:
        upscaler = chosen(pipeline, task.upscaler, task.upscaler_file)
        source, size = Image.fromarray(task.image), (task.width, task.height)
        picture = yield from enlarge(upscaler, source, size, task.repeats)
    picture = laid_onto(task.canvas, picture) if task.canvas else picture
    return Picture(compress(picture, task.output), *picture.size)
