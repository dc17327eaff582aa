"""Turns an /img2vid request into a task."""

import secrets
from dataclasses import fields, replace

import numpy as np
from PIL import Image, ImageOps

from pipelines.errors import BadInputError
from pipelines.media.image_files import remove_alpha
from pipelines.request import uploads
from pipelines.request.infotext import video_infotext
from pipelines.request.params import Img2Vid
from pipelines.sampling.names import SAMPLERS
from pipelines.tasks import Format, OutputOptions, VideoTask
from server.admission import at_most
from server.registry.served_model import ServedModel
from server.requests import ResolvedRequest

_WIDE, _NARROW = 1024, 576


def admit_filming(request: Img2Vid, served: ServedModel, file_format: Format) -> ResolvedRequest:
    model, limits = served.model, served.settings
    if not model.family.video:
        raise BadInputError("model", f"must be a video model, and {model.family.label} is not one")
    source = remove_alpha(uploads.open_picture(request.image, limits.max_megapixels))
    usual = (_WIDE, _NARROW) if source.width >= source.height else (_NARROW, _WIDE)
    width = at_most("width", request.width or usual[0], limits.max_size)
    height = at_most("height", request.height or usual[1], limits.max_size)
    frames = request.frames or model.diffusion.config.get("num_frames", 25)
    task = VideoTask(
        image=np.asarray(ImageOps.fit(source, (width, height), Image.Resampling.LANCZOS)),
        width=width,
        height=height,
        frames=at_most("frames", frames, limits.max_frames),
        fps=request.fps,
        motion=request.motion,
        augmentation=request.augmentation,
        steps=at_most("steps", request.steps or model.defaults.steps, limits.max_steps),
        min_cfg_scale=request.min_cfg_scale,
        cfg_scale=model.defaults.cfg_scale if request.cfg_scale is None else request.cfg_scale,
        sampler=request.sampler,
        eta=SAMPLERS[request.sampler].eta,
        seed=secrets.randbits(32) if request.seed == -1 else request.seed,
        rng=request.rng,
        decode_frames=request.decode_frames,
    )
    task = replace(
        task, output=OutputOptions(file_format, request.quality, video_infotext(task, model))
    )
    used = {f.name: getattr(task, f.name) for f in fields(task) if f.name in Img2Vid.model_fields}
    del used["image"]
    return ResolvedRequest(
        [task],
        used | {"model": model.name, "format": file_format, "quality": request.quality},
        served.model_plan,
        request,
    )
