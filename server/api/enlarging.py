"""The upscalers that a request may name."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pipelines.checkpoints.file_index import pick
from pipelines.configs.upscalers import identify_upscaler
from pipelines.errors import AdapterError, BadInputError, attributed_to
from pipelines.tasks import LANCZOS, NEAREST, NamedFile
from server.registry.served_model import ServedModel

# A1111's labels. It has its own for the Real-ESRGAN files that it downloads.
LATENT_LABELS = {
    "Latent": "latent",
    "Latent (antialiased)": "latent",  # antialiasing does nothing to an enlargement
    "Latent (bicubic)": "latent_bicubic",
    "Latent (bicubic antialiased)": "latent_bicubic",
    "Latent (nearest)": "latent_nearest",
    "Latent (nearest-exact)": "latent_nearest",
}
_LABELS = LATENT_LABELS | {
    "None": LANCZOS,
    "R-ESRGAN 4x+": "RealESRGAN_x4plus",
    "R-ESRGAN 4x+ Anime6B": "RealESRGAN_x4plus_anime_6B",
    "R-ESRGAN 2x+": "RealESRGAN_x2plus",
    "R-ESRGAN General 4xV3": "realesr-general-x4v3",
    "R-ESRGAN General WDN 4xV3": "realesr-general-wdn-x4v3",
    "R-ESRGAN AnimeVideo": "realesr-animevideov3",
}


@dataclass(frozen=True)
class Upscaler:
    name: str
    file: NamedFile | None = None
    scale: int | None = None  # a network's own


def native_upscaler(label: str) -> str:
    return _LABELS.get(label, label)


def upscaler_names(served: ServedModel) -> list[str]:
    """The default comes first."""
    own = [served.upscaler.name] if served.upscaler else []
    return list(
        dict.fromkeys([*own, LANCZOS, NEAREST, *(f.name for f in served.upscalers.files())])
    )


def find_upscaler(
    field: str, given: str | None, served: ServedModel, more: Collection[str] = ()
) -> Upscaler:
    own = served.upscaler
    built_in = [*[each.name for each in [own] if each], LANCZOS, NEAREST, *more]
    files = {file.name: file for file in served.upscalers.files() if file.name not in built_in}
    try:
        named = [*(NamedFile(name, Path()) for name in built_in), *files.values()]
        name = pick(named, given or built_in[0]).name
        if file := files.get(name):
            with attributed_to(field, file):
                return Upscaler(name, file, identify_upscaler(file.path).scale)
    except AdapterError as error:
        raise BadInputError(field, str(error)) from error
    return Upscaler(name, scale=own.scale if own and name == own.name else None)
