"""Translates A1111's upscaling."""

from pipelines.request import uploads
from pipelines.request.params import Upscale
from pipelines.request.validation import validate
from server.admission import admit_upscaling
from server.api.compat import common
from server.api.compat.a1111.resize_modes import centred_crop
from server.api.compat.a1111.schemas import Extras
from server.api.enlarging import native_upscaler
from server.registry.served_model import ServedModel
from server.requests import ResolvedRequest

_NAMES = {"upscaler": "upscaler_1", "scale": "upscaling_resize"}
_NEUTRAL = dict.fromkeys(("gfpgan_visibility", "codeformer_visibility"), (0,))


def admit(body: Extras, data: bytes, served: ServedModel) -> ResolvedRequest:
    blends = (body.model_extra or {}).get("upscaler_2") not in (None, "None")
    body.refuse_changed(_NEUTRAL | ({"extras_upscaler_2_visibility": (0,)} if blends else {}))
    scale, wanted = body.upscaling_resize, (body.upscaling_resize_w, body.upscaling_resize_h)
    if body.resize_mode:
        width, height = uploads.open_picture(data, served.settings.max_megapixels).size
        scale = max(wanted[0] / width, wanted[1] / height)
    with common.renaming(_NAMES):
        fields = {"image": data, "upscaler": native_upscaler(body.upscaler_1), "scale": scale}
        resolved = admit_upscaling(validate(Upscale, fields), served, "png")
    if not (body.resize_mode and body.upscaling_crop and all(wanted)):
        return resolved
    [task] = resolved.tasks
    return common.with_tasks_changed(
        resolved, canvas=centred_crop((task.width, task.height), wanted)
    )
