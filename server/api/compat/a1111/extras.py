"""Translates A1111's upscaling requests, which it calls extras."""

from pipelines.request import uploads
from pipelines.request.context import at_most
from pipelines.request.params import Upscale
from pipelines.request.upscalers import upscaler_name
from pipelines.request.validation import validate
from server import admission
from server.api.compat.a1111.resize_modes import center_crop
from server.api.compat.a1111.schemas import Extras
from server.api.compat.common import merged, renaming_errors, with_tasks_changed
from server.registry.served_model import ServedModel
from server.requests import ResolvedRequest

_CLIENT_NAMES = {"upscaler": "upscaler_1", "scale": "upscaling_resize"}
# These have no bearing on the image, or only together with a field that is refused.
_HARMLESS_FIELDS = {
    "show_extras_results",
    "upscale_first",
    "codeformer_weight",
    "upscaler_2",
    "extras_upscaler_2_visibility",
}


def admit_batch(body: Extras, files: list[bytes], served: ServedModel) -> ResolvedRequest:
    """Resolve a request into a task for each file, or raise `BadInputError`."""
    limits = served.settings
    at_most("imageList", len(files), limits.max_count)
    uploads.require_total(files, limits.max_megapixels, "imageList")
    requests = [admit(body, data, served) for data in files]
    tasks = [resolved.tasks[0] for resolved in requests]
    pixels = sum(task.width * task.height for task in tasks)
    at_most("the megapixels of the results", pixels // 10**6, limits.max_megapixels)
    return merged(requests, tasks)


def admit(body: Extras, data: bytes, served: ServedModel) -> ResolvedRequest:
    """Resolve a request for one file, or raise `BadInputError`."""
    body.refuse_unsupported({"gfpgan_visibility": (0,), "codeformer_visibility": (0,)})
    if (body.model_extra or {}).get("upscaler_2") not in (None, "None"):
        body.refuse_unsupported({"extras_upscaler_2_visibility": (0,)})
    body.warn_ignored(_HARMLESS_FIELDS)

    image = uploads.open_image(data, served.settings.max_megapixels)
    has_target_size = body.resize_mode == 1
    target_width, target_height = body.upscaling_resize_w, body.upscaling_resize_h
    scale = body.upscaling_resize
    if has_target_size:
        scale = max(target_width / image.width, target_height / image.height)
    with renaming_errors(_CLIENT_NAMES):
        fields = {"image": image, "upscaler": upscaler_name(body.upscaler_1), "scale": scale}
        resolved = admission.admit(validate(Upscale, fields), served)

    if has_target_size and body.upscaling_crop and target_width and target_height:
        [task] = resolved.tasks
        canvas = center_crop((task.width, task.height), (target_width, target_height))
        return with_tasks_changed(resolved, canvas=canvas)
    return resolved
