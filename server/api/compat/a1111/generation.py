"""Translates A1111's txt2img and img2img."""

import re
from dataclasses import replace

from pipelines.errors import BadInputError
from pipelines.media.image_files import remove_alpha
from pipelines.request import uploads
from pipelines.sampling.names import sampler_and_scheduler
from server.admission import at_most, usual_fields
from server.api.compat import common, sdcpp_fields
from server.api.compat.a1111 import scripts
from server.api.compat.a1111.resize_modes import Framed, Size, centred_crop, frame
from server.api.compat.a1111.schemas import Img2Img, Overrides, Txt2Img
from server.api.compat.common import Fields, as_upload, rounded
from server.api.enlarging import native_upscaler
from server.registry.served_model import ServedModel
from server.requests import ResolvedRequest

_NAMES = {
    "sampler": "sampler_name",
    "count": "batch_size",
    "strength": "denoising_strength",
    "guidance": "distilled_cfg_scale",
    "image": "init_images",
    "loras": "lora",
    "controlnets": scripts.FIELD,
    "hires.upscaler": "hr_upscaler",
    "hires.scale": "hr_scale",
    "hires.steps": "hr_second_pass_steps",
    "hires.strength": "denoising_strength",
    "hires.width": "hr_resize_x",
    "hires.height": "hr_resize_y",
}
_NEUTRAL = {
    **dict.fromkeys(("styles", "script_name", "infotext", "extra_images", "firstpass_image"), ()),
    "latent_mask": (),
    "s_min_uncond": (0,),
    **dict.fromkeys(("subseed_strength", "restore_faces", "tiling", "s_churn"), (0,)),
    **dict.fromkeys(("seed_resize_from_w", "seed_resize_from_h"), (0, -1)),
    **dict.fromkeys(("s_noise", "initial_noise_multiplier", "mask_round"), (1,)),
    "refiner_checkpoint": ("None",),
}
NEUTRAL_OPTIONS = {
    **dict.fromkeys(("eta_noise_seed_delta", "face_restoration", "tiling", "s_churn"), (0,)),
    **dict.fromkeys(("img2img_color_correction", "img2img_fix_steps", "img2img_extra_noise"), (0,)),
    **dict.fromkeys(("sigma_min", "sigma_max", "rho", "always_discard_next_to_last_sigma"), (0,)),
    **dict.fromkeys(("initial_noise_multiplier", "inpainting_mask_weight", "eta_ancestral"), (1,)),
    **dict.fromkeys(("eta_ddim", "s_min_uncond", "skip_early_cond", "token_merging_ratio"), (0,)),
    **dict.fromkeys(("sgm_noise_multiplier", "sdxl_clip_l_skip"), (0,)),
    "s_noise": (1,),
    "sd_noise_schedule": ("Default",),
    "upscaler_for_img2img": ("None", "Lanczos"),
    "img2img_background_color": ("#ffffff",),
    "forge_additional_modules": (),
    "sd_hypernetwork": ("None",),
    "emphasis": ("Original",),
}
_INNERMOST_BRACKETS = re.compile(r"(?<!\\)\[([^][]*)\]")
_MOST_NESTING = 8


def _has_unread_syntax(prompt: str) -> bool:
    """Prompt editing, alternation, composition or a hypernetwork."""
    for _ in range(_MOST_NESTING):
        for inside in _INNERMOST_BRACKETS.findall(prompt):
            _, colon, last = inside.rpartition(":")
            if "|" in inside or (colon and last.strip().replace(".", "").isdigit()):
                return True
        prompt = _INNERMOST_BRACKETS.sub("", prompt)
    return "AND" in prompt.split()[1:-1] or "<hypernet:" in prompt


def check_options(options: Overrides, prefix: str) -> None:
    options.refuse_changed(NEUTRAL_OPTIONS, prefix)
    if options.sd_vae not in (None, "", "Automatic", "auto", "None"):
        raise BadInputError(
            f"{prefix}sd_vae", "must be Automatic; a model's VAE is a server setting"
        )


def _hires(body: Txt2Img, size: Size, served: ServedModel) -> tuple[Fields, Fields]:
    """The native field, and the changes to the task."""
    alike = {
        "hr_prompt": (body.prompt,),
        "hr_negative_prompt": (body.negative_prompt,),
        "hr_sampler_name": (body.sampler_name, "Use same sampler"),
        "hr_scheduler": (body.scheduler, "Use same scheduler"),
        "hr_checkpoint_name": ("Use same checkpoint",),
        "hr_cfg": (body.cfg_scale,),
    }
    body.refuse_changed(alike | {"firstphase_width": (0,), "firstphase_height": (0,)})
    zoom = max(body.hr_resize_x / size[0], body.hr_resize_y / size[1]) or body.hr_scale
    if zoom < 1:
        raise BadInputError("hr_scale", "must not make the picture smaller")
    width, height = (rounded(side * zoom + 1e-6, served) for side in size)
    kept = rounded(body.hr_resize_x or width, served), rounded(body.hr_resize_y or height, served)
    fields = {
        "width": width,
        "height": height,
        "steps": body.hr_second_pass_steps or None,
        "strength": None if body.denoising_strength is None else max(0.01, body.denoising_strength),
        "upscaler": native_upscaler(body.hr_upscaler or "Latent"),
    }
    return fields, {} if kept == (width, height) else {
        "canvas": centred_crop((width, height), kept)
    }


def _common_fields(body: Txt2Img, options: Overrides, served: ServedModel) -> Fields:
    body.refuse_changed(_NEUTRAL)
    for name in ("prompt", "negative_prompt"):
        text = (getattr(body, name) or "").partition("<sd_cpp_extra_args>")[0][:50_000]
        if served.model.family.unet and _has_unread_syntax(text):
            raise BadInputError(name, "[a:b:0.5], [a|b], AND and hypernetworks are not supported")
    sampler, suffix = sampler_and_scheduler(body.sampler_name or body.sampler_index)
    scheduler = body.scheduler if body.scheduler.lower() not in ("", "automatic") else suffix
    clip_skip = max(body.clip_skip, options.CLIP_stop_at_last_layers or 0)
    return {
        "negative_prompt": body.negative_prompt or None,
        "seed": body.seed,
        "sampler": sampler or None,
        "scheduler": scheduler,
        "steps": body.steps or None,
        "cfg_scale": body.cfg_scale,
        "guidance": body.distilled_cfg_scale,
        "eta": body.eta,
        "clip_skip": clip_skip if clip_skip > 1 else None,
        "rng": "cpu" if options.randn_source == "CPU" else "cuda",
        "loras": sdcpp_fields.loras(body.lora),
        "previews": "auto",
    }


def _size(body: Txt2Img, usual: Size, served: ServedModel) -> Size:
    pinned, limit = served.table.pinned, served.settings.max_size
    width = at_most("width", pinned.width or body.width or usual[0], limit)
    height = at_most("height", pinned.height or body.height or usual[1], limit)
    return rounded(width, served), rounded(height, served)


def _admit_one(
    body: Txt2Img, fields: Fields, size: Size, framed: Framed | None, served: ServedModel
) -> ResolvedRequest:
    fields, changes = fields | {"width": size[0], "height": size[1]}, Fields()
    if framed:
        mask = framed.mask and as_upload(framed.mask)
        fields |= {
            "image": as_upload(framed.image),
            "mask": mask,
            "strength": body.denoising_strength,
        }
        changes = framed.task_changes
    elif body.enable_hr:
        fields["hires"], changes = _hires(body, size, served)
    fields["controlnets"] = [
        scripts.control(index, unit, size, "hires" in fields, framed, served)
        for index, unit in enumerate(scripts.units_of(body.alwayson_scripts, served))
    ]
    resolved = common.admit_leniently(fields, served)
    return common.with_tasks_changed(resolved, **changes)


def admit(body: Txt2Img, options: Overrides, served: ServedModel) -> ResolvedRequest:
    count = at_most("batch_size", body.batch_size * body.n_iter, served.settings.max_count)
    with common.renaming(_NAMES):
        fields, usual = _common_fields(body, options, served), usual_fields(served)
        fields |= sdcpp_fields.prompt_fields(body.prompt)
        count = at_most("batch_size", fields.get("count", count), served.settings.max_count)
        body = body.model_copy(update={k: fields[k] for k in ("width", "height") if k in fields})
        size = _size(body, (usual["width"], usual["height"]), served)
        if not isinstance(body, Img2Img):
            return _admit_one(body, fields | {"count": count}, size, None, served)
        if len(body.init_images) > body.batch_size:
            raise BadInputError("init_images", "must not be more than batch_size")
        megapixels, each = served.settings.max_megapixels, list[ResolvedRequest]()
        uploads.require_total(body.init_images, megapixels, "init_images")
        marked = uploads.open_picture(body.mask, megapixels, "mask") if body.mask else None
        # Several sources make the batch, and take turns through its iterations.
        count = len(body.init_images) * body.n_iter if len(body.init_images) > 1 else count
        for data in body.init_images:
            framed = frame(remove_alpha(uploads.open_picture(data, megapixels)), marked, size, body)
            each.append(_admit_one(body, fields | {"count": count}, size, framed, served))
            fields["seed"] = each[0].settings["seed"]
        return replace(each[0], tasks=[each[i % len(each)].tasks[i] for i in range(count)])
