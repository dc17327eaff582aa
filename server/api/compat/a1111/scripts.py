"""`alwayson_scripts`: ControlNet's units are honoured, and other scripts that are on refused."""

import re
from typing import Any

from PIL import ImageOps

from pipelines.errors import BadInputError
from pipelines.media.image_files import remove_alpha
from pipelines.request import uploads
from pipelines.request.validation import validate
from server.api.compat.a1111.resize_modes import CROP, EXTEND, STRETCH, Framed, Size, fitted
from server.api.compat.a1111.schemas import ControlUnit, Script
from server.api.compat.common import Fields, as_upload, renaming
from server.registry.served_model import ServedModel

FIELD = "alwayson_scripts.controlnet.args"
MODULES = ("none", "canny", "invert")
_RESIZE_MODES: dict[int | str, int] = {mode: mode for mode in (STRETCH, CROP, EXTEND)} | {
    "Just Resize": STRETCH,
    "Crop and Resize": CROP,
    "Scale to Fit (Inner Fit)": CROP,
    "Resize and Fill": EXTEND,
    "Envelope (Outer Fit)": EXTEND,
}
_NEUTRAL = {
    "mask": (),
    "mask_image": (),
    "effective_region_mask": (),
    "advanced_weighting": (),
    "control_mode": (0, "Balanced"),
    "guess_mode": (0,),
    "guessmode": (0,),
}


def without_hash(title: str) -> str:
    return re.sub(r" \[[0-9a-f]{8,12}\]$", "", title)


def _is_on(script: Script) -> bool:
    first: Any = script.args[0] if script.args else False
    return bool(
        first.get("enabled", first.get("enable", True)) if isinstance(first, dict) else first
    )


def units_of(scripts: dict[str, Script], served: ServedModel) -> list[ControlUnit]:
    units = []
    for name, script in scripts.items():
        if name.lower() != "controlnet":
            if _is_on(script):
                raise BadInputError(f"alwayson_scripts.{name[:40]}", "is not supported")
            continue
        for index, given in enumerate(script.args):
            with renaming({each: f"{FIELD}.{index}.{each}" for each in ControlUnit.model_fields}):
                unit = validate(ControlUnit, given)
            if unit.enabled and (unit.model.lower(), unit.module.lower()) != ("none", "none"):
                units.append(unit)
    if len(units) > (most := served.settings.max_controlnets):
        raise BadInputError(FIELD, f"must be at most {most}, not {len(units)}")
    return units


def control(
    index: int,
    unit: ControlUnit,
    size: Size,
    hires: bool,
    framed: Framed | None,
    served: ServedModel,
) -> Fields:
    field, module = f"{FIELD}.{index}.", unit.module.lower().partition(" (")[0]
    unit.refuse_changed(_NEUTRAL | ({"hr_option": ("Both", 0)} if hires else {}), field)
    if module not in MODULES:
        raise BadInputError(f"{field}module", f"must be one of: {', '.join(MODULES)}")
    if unit.resize_mode not in _RESIZE_MODES:
        raise BadInputError(f"{field}resize_mode", "must be 0, 1 or 2")
    picture = framed.image if framed else None
    if data := unit.image or unit.input_image:
        opened = uploads.open_picture(data, served.settings.max_megapixels, f"{field}image")
        picture = remove_alpha(opened, "black" if module == "none" else "white")
        if framed and framed.region:
            picture = picture.resize(framed.task_changes["canvas"].size).crop(framed.region)
        picture = fitted(picture, size, _RESIZE_MODES[unit.resize_mode])
    if picture is None:
        raise BadInputError(f"{field}image", "is needed")
    given = zip((unit.threshold_a, unit.threshold_b), (100, 200), strict=True)
    return {
        "name": without_hash(unit.model),
        "image": as_upload(ImageOps.invert(picture) if module == "invert" else picture),
        "preprocessor": "canny" if module == "canny" else "none",
        "thresholds": [
            usual if own < 0 or module != "canny" else round(own) for own, usual in given
        ],
        "strength": unit.weight,
        "start": unit.guidance_start,
        "end": unit.guidance_end,
    }
