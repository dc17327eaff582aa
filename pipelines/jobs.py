"""A task, as work for the engine."""

from PIL import Image

from pipelines.calls import Work
from pipelines.catalog.compression import compress
from pipelines.catalog.tasks import LANCZOS, Drawing, Picture, Task
from pipelines.drawing import draw
from pipelines.pipeline import Pipeline
from pipelines.upscaling import enlarge


def perform(pipeline: Pipeline, task: Task) -> Work[Picture]:
    if isinstance(task, Drawing):
        picture = yield from draw(pipeline, task)
    else:
        upscaler = None if task.upscaler == LANCZOS else pipeline.upscaler
        source, size = Image.fromarray(task.image), (task.width, task.height)
        picture = yield from enlarge(upscaler, source, size, task.repeats)
    return Picture(compress(picture, task.output), *picture.size)
