"""A task, as work for the engine."""

from PIL import Image

from pipelines.engine.calls import Work
from pipelines.generate.image import generate_image
from pipelines.generate.previews import ProgressCallback, ProgressReporter
from pipelines.generate.upscale import select_upscaler, upscale_image
from pipelines.generate.video import generate_video
from pipelines.loading.pipeline import Pipeline
from pipelines.media.image_files import encode_image
from pipelines.media.images import paste_onto_canvas
from pipelines.media.video_files import encode_video
from pipelines.tasks import EncodedImage, ImageTask, Task, VideoTask


def run_task(
    pipeline: Pipeline, task: Task, report: ProgressCallback | None = None
) -> Work[EncodedImage]:
    if isinstance(task, VideoTask):
        frames = yield from generate_video(pipeline, task, ProgressReporter(report))
        return EncodedImage(encode_video(frames, task.fps, task.output), *frames[0].size)
    if isinstance(task, ImageTask):
        picture = yield from generate_image(pipeline, task, report)
    else:
        upscaler = select_upscaler(pipeline, task.upscaler, task.upscaler_file)
        source, size = Image.fromarray(task.image), (task.width, task.height)
        picture = yield from upscale_image(upscaler, source, size, task.repeats)
    picture = paste_onto_canvas(task.canvas, picture) if task.canvas else picture
    return EncodedImage(encode_image(picture, task.output), *picture.size)
