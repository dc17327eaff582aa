"""Turns a request into tasks: it fixes every default, and refuses what cannot be done."""

import secrets
from dataclasses import asdict, fields, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pipelines.errors import BadInputError
from pipelines.media.image_files import parameters_fit, remove_alpha
from pipelines.request import uploads
from pipelines.request.infotext import infotext, video_infotext
from pipelines.request.params import (
    HiresOptions,
    Img2Img,
    Img2Vid,
    MediaRequest,
    SkipLayerOptions,
    Txt2Img,
    Upscale,
)
from pipelines.sampling.names import SAMPLERS
from pipelines.tasks import (
    LATENT_UPSCALERS,
    Format,
    Hires,
    ImageTask,
    OutputOptions,
    SkipLayers,
    Task,
    UpscaleTask,
    VideoTask,
)
from server.api.enlarging import find_upscaler
from server.api.steering import steer, steering_used, untagged
from server.api.suitability import check_options, check_prompt
from server.registry.served_model import ServedModel
from server.requests import ResolvedRequest

_WIDE, _NARROW = 1024, 576
_LANCZOS_SCALE = 4
_LONGEST_SIDE = {"webp": 16383, "jpeg": 65500}


def at_most(field: str, value: int, limit: int) -> int:
    if value > limit:
        raise BadInputError(field, f"must be at most {limit}, not {value}")
    return value


def _longest_side(served: ServedModel) -> int:
    limits, model = served.settings, served.model
    longest = limits.max_size
    if model.longest_side and (limits.max_native_size or longest) > model.longest_side:
        longest = min(longest, model.longest_side)
    return max(1, longest // model.family.size_multiple) * model.family.size_multiple


def _size(
    width: int | None,
    height: int | None,
    like: tuple[float, float],
    served: ServedModel,
    prefix: str = "",
) -> tuple[int, int]:
    """Sides that are not given follow the shape, or the size, of `like`."""
    limit, multiple = _longest_side(served), served.model.family.size_multiple
    given = {f"{prefix}width": width, f"{prefix}height": height}
    for field, side in given.items():
        if at_most(field, side or 0, limit) % multiple:
            raise BadInputError(field, f"must be a multiple of {multiple}, not {side}")
    factor = width / like[0] if width else height / like[1] if height else 1
    sides = []
    for (field, side), natural in zip(given.items(), like, strict=True):
        sides.append(side or max(1, round(natural * factor) // multiple) * multiple)
        if sides[-1] > limit:
            raise BadInputError(field, f"would be {sides[-1]}; give one of at most {limit}")
    return sides[0], sides[1]


def _hires(options: HiresOptions, size: tuple[int, int], steps: int, served: ServedModel) -> Hires:
    if options.scale and (options.width or options.height):
        raise BadInputError("hires.scale", "must be left out when width or height is given")
    scale = options.scale or 2
    enlarger = find_upscaler("hires.upscaler", options.upscaler, served, LATENT_UPSCALERS)
    return Hires(
        *_size(options.width, options.height, (size[0] * scale, size[1] * scale), served, "hires."),
        steps=at_most("hires.steps", options.steps or steps, served.settings.max_steps),
        strength=options.strength,
        upscaler=enlarger.name,
        upscaler_file=enlarger.file,
    )


def _skip_layers(options: SkipLayerOptions | None) -> SkipLayers | None:
    if options is None or not options.scale:
        return None
    return SkipLayers(options.scale, tuple(sorted(set(options.layers))), options.start, options.end)


def _drawing(request: Txt2Img, served: ServedModel, source: Image.Image | None) -> ImageTask:
    model, limits, defaults = served.model, served.settings, served.model.defaults
    sampler = request.sampler or defaults.sampler
    check_options(request, sampler, model)
    prompt, loras = untagged(request)
    check_prompt("prompt", prompt, served)
    check_prompt("negative_prompt", request.negative_prompt, served)
    if source is None:
        usual = min(model.default_size, _longest_side(served))
        size = _size(request.width or usual, request.height or usual, (1, 1), served)
    else:
        shrink = min(1, _longest_side(served) / max(source.size))
        size = _size(
            request.width, request.height, (source.width * shrink, source.height * shrink), served
        )
    steps = at_most(
        "steps", request.steps or min(defaults.steps, limits.max_steps), limits.max_steps
    )
    clip_skip = max(request.clip_skip or 1, model.family.clip_skip)
    task = ImageTask(
        prompt=prompt,
        negative_prompt=request.negative_prompt,
        width=size[0],
        height=size[1],
        steps=steps,
        cfg_scale=defaults.cfg_scale if request.cfg_scale is None else request.cfg_scale,
        guidance=defaults.guidance if request.guidance is None else request.guidance,
        sampler=sampler,
        scheduler=request.scheduler or defaults.scheduler or SAMPLERS[sampler].scheduler,
        eta=SAMPLERS[sampler].eta if request.eta is None else request.eta,
        flow_shift=request.flow_shift,
        slg=_skip_layers(request.slg),
        seed=secrets.randbits(32) if request.seed == -1 else request.seed,
        clip_skip=at_most("clip_skip", clip_skip, model.max_clip_skip),
        rng=request.rng,
        preset=request.preset,
        vae_tiling=request.vae_tiling,
        hires=_hires(request.hires, size, steps, served) if request.hires else None,
    )
    return steer(task, request, loras, served)


def _redrawing(request: Img2Img, served: ServedModel) -> ImageTask:
    megapixels = served.settings.max_megapixels
    source = remove_alpha(uploads.open_picture(request.image, megapixels))
    task = _drawing(request, served, source)
    mask = None if request.mask is None else uploads.open_mask(request.mask, megapixels)
    usual = 1.0 if mask and served.model.inpaints else 0.75
    return replace(
        task,
        image=np.asarray(source.resize(task.final_size, Image.Resampling.LANCZOS)),
        mask=np.asarray(mask.resize(task.final_size, Image.Resampling.BOX)) if mask else None,
        strength=usual if request.strength is None else request.strength,
    )


def usual_fields(served: ServedModel) -> dict[str, Any]:
    """What a request gets for the fields that it leaves out."""
    side = min(served.model.default_size, _longest_side(served))
    usual = {k: v for k, v in vars(served.model.defaults).items() if v is not None}
    tables = (
        each.model_dump(exclude_none=True) for each in (served.table.defaults, served.table.pinned)
    )
    return reduce(or_, tables, usual | {"width": side, "height": side})


def _with_models_fields(request: Txt2Img, served: ServedModel) -> Txt2Img:
    usual = served.table.defaults.model_dump(exclude_none=True, exclude=request.model_fields_set)
    if isinstance(request, Img2Img):  # its size is the picture's
        usual = {k: v for k, v in usual.items() if k not in ("width", "height")}
    fields = usual | served.table.pinned.model_dump(exclude_none=True)
    if served.table.pinned.sampler and SAMPLERS[served.table.pinned.sampler].eta is None:
        fields["eta"] = None
    return request.model_copy(update=fields)


def admit_drawing(request: Txt2Img, served: ServedModel, file_format: Format) -> ResolvedRequest:
    request = _with_models_fields(request, served)
    at_most("count", request.count, served.settings.max_count)
    first = (
        _redrawing(request, served)
        if isinstance(request, Img2Img)
        else _drawing(request, served, None)
    )
    tasks: list[Task] = []
    for index in range(request.count):
        task = replace(first, seed=first.seed + index)
        output = OutputOptions(file_format, request.quality, infotext(task, served.model))
        if not parameters_fit(output):
            raise BadInputError("format", "must be png or webp: JPEG cannot hold so long a prompt")
        tasks.append(replace(task, output=output))
    used = {
        f.name: getattr(first, f.name)
        for f in fields(first)
        if f.name in type(request).model_fields
    }
    used |= {"image": None, "mask": None, "hires": first.hires and dict(vars(first.hires))}
    if first.hires:
        del used["hires"]["upscaler_file"]
    used |= steering_used(first)
    used["slg"] = first.slg and asdict(first.slg)
    used |= {"model": served.model.name, "count": request.count, "format": file_format}
    used["quality"] = request.quality
    return ResolvedRequest(
        tasks,
        {name: value for name, value in used.items() if value is not None},
        served.model_plan,
        request,
    )


def admit_upscaling(request: Upscale, served: ServedModel, file_format: Format) -> ResolvedRequest:
    enlarger, megapixels = (
        find_upscaler("upscaler", request.upscaler, served),
        served.settings.max_megapixels,
    )
    name, model_scale = enlarger.name, enlarger.scale
    scale = request.scale or model_scale or _LANCZOS_SCALE
    source = uploads.open_picture(request.image, megapixels)
    width, height = (max(1, round(side * scale**request.repeats)) for side in source.size)
    largest = source.width * source.height * max(scale, model_scale or 0) ** (2 * request.repeats)
    if largest > megapixels * 10**6:
        raise BadInputError(
            "repeats" if request.repeats > 1 else "image",
            f"the result would have {largest / 10**6:.0f} megapixels; the limit is {megapixels}",
        )
    if max(width, height) > (side := _LONGEST_SIDE.get(file_format, 2**31)):
        raise BadInputError("format", f"must be png for a side above {side} pixels")
    task = UpscaleTask(
        image=np.asarray(source),
        upscaler=name,
        upscaler_file=enlarger.file,
        repeats=request.repeats,
        width=width,
        height=height,
        output=OutputOptions(file_format, request.quality, str(source.info.get("parameters", ""))),
    )
    if not parameters_fit(task.output):
        task = replace(task, output=OutputOptions(file_format, request.quality))
    used = {"upscaler": name, "repeats": request.repeats, "scale": scale, "format": file_format}
    return ResolvedRequest([task], used | {"quality": request.quality}, served.model_plan, request)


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


def admit(params: MediaRequest, served: ServedModel, file_format: Format) -> ResolvedRequest:
    """Resolve a request of any kind against a served model, or raise `BadInputError`."""
    if isinstance(params, Upscale):
        return admit_upscaling(params, served, file_format)
    if isinstance(params, Img2Vid):
        return admit_filming(params, served, file_format)
    return admit_drawing(params, served, file_format)
