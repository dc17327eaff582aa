"""Finds the model that the settings name, downloading what is not here."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipelines.checkpoints import demo, hub
from pipelines.checkpoints.describe import flag
from pipelines.checkpoints.diffusers_folder import NETWORK_FOLDERS, read_component
from pipelines.checkpoints.file_index import FileIndex, Fingerprints, fingerprint
from pipelines.checkpoints.identify import identify
from pipelines.checkpoints.memory import MemoryEstimate, estimate_weights
from pipelines.checkpoints.model_folders import folders_for
from pipelines.configs.upscalers import identify_upscaler
from pipelines.errors import ModelError
from pipelines.families.registry import FAMILY_SETTINGS
from pipelines.formats.index import CheckpointIndex, TensorInfo
from pipelines.specs.family import FamilySpec, FlowSchedule
from pipelines.specs.model import ModelSpec, UpscalerSpec, components
from pipelines.text.tokenizers import load_tokenizers
from server.config.model_settings import ModelSettings
from server.config.settings import Settings
from server.errors import StartupError
from server.pool.tasks import ModelPlan

# By setting: its label in a picture's parameters, and the folders that may hold it on the hub.
PARTS = {
    "clip_l": ("TE", ("text_encoder", ".")),
    "clip_g": ("TE", ("text_encoder_2", ".")),
    "t5xxl": ("TE", ("text_encoder", "text_encoder_2", "text_encoder_3", ".")),
    "llm": ("TE", ("text_encoder", ".")),
    "clip_vision": ("TE", ("image_encoder", ".")),
    "diffusion_model": ("Unet", ("unet", "transformer", ".")),
    "vae": ("VAE", ("vae", ".")),
}


@dataclass(frozen=True)
class ServedModel:
    """What requests may ask for."""

    model: ModelSpec
    upscaler: UpscalerSpec | None
    settings: Settings
    loras: FileIndex
    embeddings: FileIndex
    controlnets: FileIndex
    decoders: FileIndex
    photomakers: FileIndex
    upscalers: FileIndex  # beside `upscaler`, which is always loaded
    fingerprints: Fingerprints  # of the model's files, when their headers were read
    table: ModelSettings = field(default_factory=ModelSettings)
    model_plan: ModelPlan = field(
        default_factory=lambda: ModelPlan([])
    )  # empty until it is planned

    @property
    def libraries(self) -> dict[str, FileIndex]:
        """The auxiliary files, under the keys that `GET /adapters` shows."""
        return {
            "loras": self.loras,
            "embeddings": self.embeddings,
            "controlnets": self.controlnets,
            "decoders": self.decoders,
            "photomakers": self.photomakers,
            "upscalers": self.upscalers,
        }

    def aux_memory(self) -> dict[str, MemoryEstimate]:
        """Of the networks that requests will load: the largest that are there now."""
        found = {}
        for component, library, count in (
            ("controlnet", self.controlnets, self.settings.max_controlnets),
            ("clip_vision", self.photomakers, 1),
            *[("upscaler", self.upscalers, 1)] * (self.upscaler is None),
        ):
            tensors: dict[str, TensorInfo] = {}
            for file in sorted(library.files(), key=lambda file: -file.fingerprint[1])[:count]:
                with suppress(ModelError):  # whoever names it will hear why
                    listed = read_component(file.path)[0].tensors.items()
                    tensors |= {f"{name} of {file.name}": stored for name, stored in listed}
            if library and (component == "upscaler" or "image" in self.model.family.tasks):
                needs = estimate_weights(CheckpointIndex(Path(), tensors), self.model.compact)
                found[component] = replace(needs, overflows_fp16=self.model.overflows(component))
        return found


def _library(settings: Settings, kind: str, *names: str) -> FileIndex:
    """Settings that end in `_dir` name a folder of files. The others may name one network."""
    folders, singles = [], []
    for name in names:
        if not (given := getattr(settings, name)):
            continue
        if name.endswith("_dir") and not given.expanduser().is_dir():
            raise StartupError(f"{given}: no such folder for {flag(name)}")
        path, label = hub.locate(str(given), (".",))
        if path.is_dir() and (name.endswith("_dir") or not (path / "config.json").exists()):
            folders.append(path)
        else:
            read_component(path)  # a damaged file should stop the start
            singles.append((label or (path.resolve().name if path.is_dir() else path.stem), path))
    if settings.serves_demo and (demo.FOLDER / kind).is_dir():
        folders.append(demo.FOLDER / kind)
    flags, model_folders = (
        " or ".join(map(flag, (*names, "models_dir"))),
        folders_for(kind, settings.models_root),
    )
    return FileIndex(flags, tuple(folders), tuple(singles), model_folders)


def _assembled(settings: Settings) -> ModelSpec:
    main: tuple[Path | None, str | None] = (demo.FOLDER if settings.serves_demo else None), None
    if settings.model:
        main = hub.locate(settings.model, NETWORK_FOLDERS)
    found = {
        slot: hub.locate(source, folders)
        for slot, (_, folders) in PARTS.items()
        if (source := getattr(settings, slot))
    }
    model = identify(main[0], **{slot: path for slot, (path, _) in found.items()})
    names = tuple((PARTS[slot][0], name or path.name) for slot, (path, name) in found.items())
    name = found.get("diffusion_model", main)[1] or model.name
    return replace(model, name=name, part_names=names)


def _refuse_idle_settings(settings: Settings, model: ModelSpec) -> None:
    """Refuse a setting that would have no effect on this model."""
    own = {setting.name for setting in model.family.settings}
    idle = [name for name in FAMILY_SETTINGS if name not in own]
    if isinstance(model.family.noise, FlowSchedule):
        idle += ["prediction", "zero_snr"]
    if not model.tokenizer_kind:
        idle.append("tokenizer")
    for name in idle:
        if getattr(settings, name) is not None:
            raise StartupError(f"{model.name}: {model.family.label} has no use for {flag(name)}")


def _adjusted(family: FamilySpec, settings: Settings) -> FamilySpec:
    if settings.serves_demo:
        family = replace(family, defaults=demo.DEFAULTS)
    own = {setting.name: getattr(settings, setting.name) for setting in family.settings}
    family = family.with_settings(own)
    return family.with_latent_scale(settings.latent_scale)


def with_tokenizer(served: ServedModel) -> ServedModel:
    """Return the model with a file for each of its tokenizers, downloading those that it lacks."""
    model = served.model
    if served.settings.tokenizer:
        model = model.with_tokenizer(hub.locate(served.settings.tokenizer)[0])
    for name in model.tokenizer_specs.keys() - model.tokenizers.keys():
        model = model.with_tokenizer(hub.tokenizer(name), name)
    load_tokenizers(model)  # admission needs them, and a wrong one should stop the start
    return replace(served, model=model)


def find_models(settings: Settings, lazy: bool = False) -> ServedModel:
    """`lazy` leaves the tokenizer, which may need a download, for later."""
    model = _assembled(settings)
    _refuse_idle_settings(settings, model)
    model = replace(
        model,
        family=_adjusted(model.family, settings),
        prediction=settings.prediction or model.prediction,
        zero_snr=model.zero_snr if settings.zero_snr is None else settings.zero_snr,
    )
    upscaler = identify_upscaler(hub.locate(settings.upscaler)[0]) if settings.upscaler else None
    paths = (part.header.path for part in components(model, None).values())
    served = ServedModel(
        model,
        upscaler,
        settings,
        loras=_library(settings, "loras", "lora_dir"),
        embeddings=_library(settings, "embeddings", "embeddings_dir"),
        controlnets=_library(settings, "controlnets", "controlnet", "controlnet_dir"),
        decoders=_library(settings, "decoders", "taesd"),
        photomakers=_library(settings, "photomakers", "photomaker"),
        upscalers=_library(settings, "upscalers"),
        fingerprints={path: fingerprint(path) for path in paths},
    )
    return served if lazy else with_tokenizer(served)
