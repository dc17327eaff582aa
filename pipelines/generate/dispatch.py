"""A task, as work for the engine."""

from PIL import Image

from pipelines.engine.calls import Work
from pipelines.generate.image import draw
from pipelines.generate.previews import Report, Watcher
from pipelines.generate.upscale import chosen, enlarge
from pipelines.generate.video import film
from pipelines.loading.pipeline import Pipeline
from pipelines.media.image_files import compress
from pipelines.media.images import laid_onto
from pipelines.media.video_files import compress_video
from pipelines.tasks import Drawing, Filming, Picture, Task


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
