"""Finds the model that the settings name, downloading what is not here."""

from dataclasses import dataclass, replace
from pathlib import Path

from pipelines.catalog import demo, hub
from pipelines.catalog.families import Family, Flow
from pipelines.catalog.identify import identify
from pipelines.catalog.kinds import flag
from pipelines.catalog.parts import Model, Upscaler
from pipelines.catalog.tokenizers import tokenizer_of
from pipelines.catalog.upscalers import identify_upscaler
from server.settings import Settings, StartupError

# By setting: its label in a picture's parameters, and the folders that may hold it on the hub.
_PARTS = {
    "clip_l": ("TE", ("text_encoder", ".")),
    "clip_g": ("TE", ("text_encoder_2", ".")),
    "t5xxl": ("TE", ("text_encoder", "text_encoder_2", "text_encoder_3", ".")),
    "llm": ("TE", ("text_encoder", ".")),
    "diffusion_model": ("Unet", ("unet", "transformer", ".")),
    "vae": ("VAE", ("vae", ".")),
}
_CHROMA = ("chroma_t5_mask", "chroma_dit_mask", "chroma_mask_pad")


@dataclass(frozen=True)
class Offer:
    """What requests may ask for."""

    model: Model
    upscaler: Upscaler | None
    settings: Settings


def _assembled(settings: Settings) -> Model:
    main: tuple[Path | None, str | None] = (demo.FOLDER if settings.serves_demo else None), None
    if settings.model:
        main = hub.locate(settings.model, hub.MODEL_FOLDERS)
    found = {
        slot: hub.locate(source, folders)
        for slot, (_, folders) in _PARTS.items()
        if (source := getattr(settings, slot))
    }
    model = identify(main[0], **{slot: path for slot, (path, _) in found.items()})
    names = tuple((_PARTS[slot][0], name or path.name) for slot, (path, name) in found.items())
    name = found.get("diffusion_model", main)[1] or model.name
    return replace(model, name=name, part_names=names)


def _refuse_idle_settings(settings: Settings, model: Model) -> None:
    idle = [] if model.family.name == "chroma" else [*_CHROMA]
    idle += ["prediction", "zero_snr"] if isinstance(model.family.noise, Flow) else []
    idle += [] if model.tokenizer_kind else ["tokenizer"]
    for name in idle:
        if getattr(settings, name) is not None:
            raise StartupError(f"{model.name}: {model.family.label} has no use for {flag(name)}")


def _adjusted(family: Family, settings: Settings) -> Family:
    if settings.serves_demo:
        family = replace(family, defaults=demo.DEFAULTS)
    if family.name == "chroma":
        [t5] = family.encoders
        padding = t5.kept_padding if settings.chroma_mask_pad is None else settings.chroma_mask_pad
        kept = None if settings.chroma_dit_mask is False else padding
        masked = settings.chroma_t5_mask is not False
        family = replace(family, encoders=(replace(t5, masked=masked, kept_padding=kept),))
    return replace(family, latent_scale=settings.latent_scale or family.latent_scale)


def find_models(settings: Settings) -> Offer:
    model = _assembled(settings)
    _refuse_idle_settings(settings, model)
    model = replace(
        model,
        family=_adjusted(model.family, settings),
        prediction=settings.prediction or model.prediction,
        zero_snr=model.zero_snr if settings.zero_snr is None else settings.zero_snr,
    )
    if model.tokenizer_kind:
        named = hub.locate(settings.tokenizer)[0] if settings.tokenizer else None
        path = named or model.tokenizer or hub.tokenizer(model.tokenizer_kind)
        model = replace(model, tokenizer=path)
        tokenizer_of(model)  # admission needs it, and a wrong one should stop the start
    upscaler = identify_upscaler(hub.locate(settings.upscaler)[0]) if settings.upscaler else None
    return Offer(model, upscaler, settings)
