"""Resolves an img2vid request into a task."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from pipelines.errors import BadInputError
from pipelines.media.image_files import remove_alpha
from pipelines.request import uploads
from pipelines.request.adjustments import warn_if_reshaped, warn_if_transparent
from pipelines.request.context import ResolveContext, at_most, check_total_pixels
from pipelines.request.infotext import infotext
from pipelines.request.output_size import check_side
from pipelines.request.params import Img2Vid
from pipelines.request.task_fields import sampling_fields
from pipelines.tasks import Format, OutputOptions, VideoTask


def resolve_video(params: Img2Vid, context: ResolveContext, file_format: Format) -> VideoTask:
    """Return the task that generates the video."""
    model, limits = context.model, context.limits
    video = model.family.video
    if video is None:
        raise BadInputError("model", f"must be a video model, and {model.family.label} is not one")
    if "img2vid" not in model.family.tasks:
        raise BadInputError("model", f"is {model.family.label}, which cannot start from an image")
    fields = sampling_fields(params, model)

    source = uploads.open_image(params.image, limits.max_megapixels)
    warn_if_transparent(source)
    source = remove_alpha(source)
    default_width, default_height = video.width, video.height
    if source.width < source.height:
        default_width, default_height = default_height, default_width
    width = check_side("width", params.width or default_width, model, limits.max_size)
    height = check_side("height", params.height or default_height, model, limits.max_size)
    fields["width"], fields["height"] = width, height
    warn_if_reshaped(source.size, (width, height), "cropped")
    fields["image"] = np.asarray(ImageOps.fit(source, (width, height), Image.Resampling.LANCZOS))

    default_frames = model.diffusion.config.get("num_frames", video.frames)
    fields["frames"] = _check_frames(params.frames or default_frames, context)
    check_total_pixels("frames", (width, height), fields["frames"], limits)
    if "fps" not in params.model_fields_set:
        fields["fps"] = video.fps
    at_most("steps", fields["steps"], limits.max_steps)
    if not model.supports("motion"):
        fields["min_cfg_scale"] = fields["cfg_scale"]  # every frame is guided alike
        fields["augmentation"] = 0.0

    task = VideoTask(**fields)
    output = OutputOptions(file_format, params.quality, infotext(task, model, type(params)))
    return replace(task, output=output)


def _check_frames(frames: int, context: ResolveContext) -> int:
    at_most("frames", frames, context.limits.max_frames)
    factor = context.model.family.latent_format.temporal_factor
    if (frames - 1) % factor:
        raise BadInputError("frames", f"must be one more than a multiple of {factor}, not {frames}")
    return frames
