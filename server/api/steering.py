"""Finds the files that a request names, and checks by their headers that they suit the model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pipelines.checkpoints.diffusers_folder import read_component
from pipelines.configs import aux_configs, controlnets
from pipelines.errors import AdapterError, BadInputError, attributed_to
from pipelines.media.image_files import remove_alpha
from pipelines.request import uploads
from pipelines.request.params import ControlOptions, LoraOptions, PhotoMakerOptions, Txt2Img
from pipelines.tasks import WHEN_CHEAP, Control, ImageTask, Lora, NamedFile, PhotoMakerInput, Pixels
from pipelines.text import prompts
from server.registry.served_model import ServedModel

_TAG = re.compile(r"\s?<(?:lora|lyco):([^<>]*)>", re.IGNORECASE)
_MOST_WEIGHT = 100
_PHOTO_SIDE = 1024  # more than the encoder takes, and little enough to send to a worker
# Tiny decoders of one shape can only be told apart by what their makers call them.
_TINY_NAMES = {"sd1": "taesd", "sd2": "taesd", "pixart_alpha": "taesd", "sd3": "taesd3"}
_TINY_NAME = re.compile(r"(?:^|/)(taesdxl|taesd3|taesd|taef1)(_decoder)?$")


@contextmanager
def _field(field: str) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise BadInputError(field, str(error)) from error


def _tagged(tag: str) -> LoraOptions:
    """A1111's `name:weight`, or `name:text weight:weight`, also as `te=` and `unet=`."""
    name, *given = (piece.strip() for piece in tag.split(":"))
    named = dict(piece.split("=", 1) for piece in given if "=" in piece)
    values = dict(zip(("te", "unet"), (each for each in given if "=" not in each), strict=False))
    try:
        weights = {key: float(value) for key, value in (values | named).items()}
        if len(weights) < len(given) or weights.keys() - {"te", "unet"}:
            raise ValueError
        text = weights.get("te", 1.0)
        return LoraOptions(name=name, weight=weights.get("unet", text), text_weight=text)
    except ValueError:
        raise BadInputError(
            "prompt", f"write a tag as <lora:name:0.8>, with a weight within ±{_MOST_WEIGHT}"
        ) from None


def untagged(request: Txt2Img) -> tuple[str, list[tuple[str, LoraOptions]]]:
    """The prompt without its tags, and every LoRA with the field that names it."""
    if _TAG.search(request.negative_prompt):
        raise BadInputError("negative_prompt", "must not hold a <lora:...> tag")
    named = [(f"loras.{i}.name", each) for i, each in enumerate(request.loras)]
    named += [("prompt", _tagged(tag)) for tag in _TAG.findall(request.prompt)]
    return _TAG.sub("", request.prompt), named


def _loras(named: list[tuple[str, LoraOptions]], served: ServedModel) -> tuple[Lora, ...]:
    if len(named) > (most := served.settings.max_loras):
        raise BadInputError("loras", f"must be at most {most}, not {len(named)}")
    loras = []
    for field, options in named:
        with _field(field):
            text_weight = options.weight if options.text_weight is None else options.text_weight
            loras.append(Lora(served.loras.find(options.name), options.weight, text_weight))
    return tuple(loras)


def _embeddings(task: ImageTask, served: ServedModel) -> tuple[tuple[str, NamedFile], ...]:
    if served.model.family.encoders[0].kind != "clip":
        return ()
    files = {file.name.rpartition("/")[2].lower(): file for file in served.embeddings.files()}
    found = {}
    for field in ("prompt", "negative_prompt"):
        for word in prompts.words_in(getattr(task, field), files):
            with _field(field), attributed_to(field, files[word]):
                aux_configs.embedding(read_component(files[word].path)[0], served.model)
            found[word] = files[word]
    return tuple(found.items())


def _control(
    field: str, options: ControlOptions, usual: bytes | None, served: ServedModel
) -> Control:
    with _field(f"{field}.name"):
        file = served.controlnets.find(options.name)
        with attributed_to(field, file):
            part = controlnets.controlnet(*read_component(file.path), served.model)
    modes = part.config.get("num_mode")
    if (options.mode is None) != (modes is None) or (modes and (options.mode or 0) >= modes):
        rule = f"must be between 0 and {modes - 1}" if modes else "is only for a union ControlNet"
        raise BadInputError(f"{field}.mode", rule)
    if options.start >= options.end:
        raise BadInputError(f"{field}.end", f"must be above the start, which is {options.start}")
    if (data := options.image or usual) is None:
        raise BadInputError(f"{field}.image", "is needed, unless there is a control_image")
    picture = uploads.open_picture(data, served.settings.max_megapixels, f"{field}.image")
    canny = options.thresholds if options.preprocessor == "canny" else None
    pixels = np.asarray(remove_alpha(picture, "white" if canny else "black"))
    return Control(file, pixels, options.strength, options.start, options.end, canny, options.mode)


def _tiny_decoder(field: str, name: str | None, served: ServedModel) -> NamedFile:
    family, library = served.model.family, served.decoders
    usual = _TINY_NAMES.get(family.name, "taesdxl" if family.latent_channels == 4 else "taef1")
    owners = {f.name: _TINY_NAME.search(f.name.lower()) for f in library.files()}
    own = (each for each, found in owners.items() if found and found[1] == usual)
    with _field(field):
        file = library.find(name or next(own, None))
        if not name and (found := owners.get(file.name)) and found[1] != usual:
            raise AdapterError(f"{file.name!r} is for another family; this one needs {usual}")
        with attributed_to(field, file):
            aux_configs.tiny_decoder(read_component(file.path)[0], served.model)
    return file


def _photo(data: bytes, field: str, served: ServedModel) -> Pixels:
    picture = remove_alpha(uploads.open_picture(data, served.settings.max_megapixels, field))
    picture.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
    return np.asarray(picture)


def _identity(request: Txt2Img, prompt: str, served: ServedModel) -> PhotoMakerInput | None:
    if not request.photos:
        if request.photomaker:
            raise BadInputError("photos", "must hold at least one picture for photomaker")
        return None
    options, library = request.photomaker or PhotoMakerOptions(), served.photomakers
    with _field("photomaker.name"):
        file = library.find(options.name)
        with attributed_to("photomaker", file):
            aux_configs.photomaker(read_component(file.path)[0], served.model)
    if not prompts.has_one_trigger(prompt):
        raise BadInputError("prompt", 'must hold "img" once, after a word such as "man" or "woman"')
    photos = tuple(_photo(data, f"photos.{i}", served) for i, data in enumerate(request.photos))
    return PhotoMakerInput(file, photos, options.start)


def steer(
    task: ImageTask, request: Txt2Img, named: list[tuple[str, LoraOptions]], served: ServedModel
) -> ImageTask:
    if len(request.controlnets) > (most := served.settings.max_controlnets):
        raise BadInputError(
            "controlnets", f"must be at most {most}, not {len(request.controlnets)}"
        )
    units = request.controlnets or ([ControlOptions()] if request.control_image else [])
    usual = request.control_image or getattr(request, "image", None)
    decoder = None
    if request.decoder != "vae":
        name = None if request.decoder == "tiny" else request.decoder
        decoder = _tiny_decoder("decoder", name, served)
    previewer = decoder if request.previews else None
    if request.previews and not decoder and served.decoders:
        with suppress(BadInputError):  # previews can do without
            previewer = _tiny_decoder("previews", None, served)
    return replace(
        task,
        loras=_loras(named, served),
        embeddings=_embeddings(task, served),
        controls=tuple(_control(f"controlnets.{i}", u, usual, served) for i, u in enumerate(units)),
        identity=_identity(request, task.prompt, served),
        decoder=decoder,
        previewer=previewer,
        previews=WHEN_CHEAP if request.previews == "auto" else request.previews,
    )


def steering_used(task: ImageTask) -> dict[str, Any]:
    """As request fields, without the pictures."""
    loras = [
        {"name": x.file.name, "weight": x.weight, "text_weight": x.text_weight} for x in task.loras
    ]
    controls = [
        {
            "name": x.file.name,
            "strength": x.strength,
            "start": x.start,
            "end": x.end,
            "mode": x.mode,
        }
        | ({"preprocessor": "canny", "thresholds": x.canny} if x.canny else {})
        for x in task.controls
    ]
    identity = task.identity and {"name": task.identity.file.name, "start": task.identity.start}
    return {
        "loras": loras or None,
        "controlnets": controls or None,
        "photomaker": identity,
        "decoder": task.decoder and task.decoder.name,
        "previews": None,  # they are no part of the picture, and need a stream
    }
