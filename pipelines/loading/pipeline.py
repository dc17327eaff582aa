"""Loads a model's components onto their devices."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from tqdm import tqdm

from devices.layers.modules import stored_bytes
from pipelines.checkpoints.memory import activations_per_value
from pipelines.engine.calls import Stage
from pipelines.engine.remote import ComponentDevices, RemoteDevice
from pipelines.families.base import family_model
from pipelines.loading.aux_models import AuxModels, PlacedUpscaler
from pipelines.loading.stages import input_spec, place_stage
from pipelines.lora.key_map import LoraKeyMap
from pipelines.models import esrgan
from pipelines.models.text_encoders import ClipEncoder, SentenceEncoder, build_encoder
from pipelines.models.vaes import build_vae, split_vae
from pipelines.models.vision import VisionEncoder
from pipelines.specs.model import (
    ModelSpec,
    Prediction,
    UpscalerSpec,
    components,
    text_encoder_names,
)
from pipelines.tasks import CacheLimits
from pipelines.text.encoder import TextEncoder
from pipelines.text.tokenizers import tokenizer_of
from pipelines.weights.state_dict import build_empty, load_weights
from pipelines.weights.tensor_reader import TensorReader

log = logging.getLogger(__name__)

_CLIPS = {"clip": ClipEncoder, "vision": VisionEncoder}


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    model: ModelSpec  # its prediction is decided
    text_encoders: list[TextEncoder]
    diffusion: Stage
    vae_encode: Stage
    vae_decode: Stage
    upscaler: PlacedUpscaler | None
    aux_models: AuxModels
    max_native_size: int | None

    @property
    def stages(self) -> dict[str, Stage]:
        own = [each.stage for each in (*self.text_encoders, self.upscaler) if each]
        return {s.name: s for s in (*own, self.diffusion, self.vae_encode, self.vae_decode)}


def empty_networks(model: ModelSpec, upscaler: UpscalerSpec | None) -> dict[str, nn.Module]:
    builders: dict[str, Callable[[], nn.Module]] = {
        name: partial(build_encoder, spec, part.config)
        for name, (spec, part) in zip(text_encoder_names(model), model.encoders, strict=True)
    }
    denoiser = family_model(model.family.name).DENOISER
    builders["diffusion"] = partial(denoiser.build, model.diffusion.config)
    builders["vae"] = partial(build_vae, model.vae)
    if upscaler:
        architecture = esrgan.ARCHITECTURES[upscaler.architecture]
        builders["upscaler"] = partial(architecture, **upscaler.part.config)
    return {name: build_empty(build) for name, build in builders.items()}


def probe_prediction(model: ModelSpec, diffusion: Stage) -> Prediction:
    """At the highest noise an epsilon model returns nearly its input; a velocity model does not.

    The inputs and the threshold are those that A1111 and stable-diffusion.cpp use.
    """
    latent = torch.zeros(1, 9 if model.inpaints else 4, 8, 8)
    latent[:, :4] = 0.5
    context = torch.full((1, 2, model.diffusion.config["cross_attention_dim"]), 0.5)
    (output,) = diffusion.run(latent=latent, timestep=torch.tensor([999.0]), context=context)
    return "v" if (output - 0.5).mean() < -1 else "epsilon"


def _decide_prediction(model: ModelSpec, diffusion: Stage) -> ModelSpec:
    if model.prediction is not None:
        return model
    probes = model.family.probes_prediction
    prediction = probe_prediction(model, diffusion) if probes else "epsilon"
    reason = "found by a probe pass" if probes else "the family's default"
    log.info("Prediction type: %s (%s; --prediction overrides it)", prediction, reason)
    return replace(model, prediction=prediction)


def load_pipeline(
    model: ModelSpec,
    sites: ComponentDevices,
    upscaler: UpscalerSpec | None = None,
    max_native_size: int | None = None,
    caches: CacheLimits | None = None,
) -> Pipeline:
    """`sites` says where each component goes. Only the denoiser may have more than one."""
    parts, files, family = components(model, upscaler), TensorReader(), model.family
    tokenizer = tokenizer_of(model) if model.tokenizer_kind else None
    # Every part is checked before any is uploaded, which is the slow half.
    loaded = empty_networks(model, upscaler)
    here = [name for name in loaded if not isinstance(sites[name], RemoteDevice)]
    for name in here:
        load_weights(loaded[name], parts[name], files.read)
    kind = family_model(family.name).DENOISER
    aux_models = AuxModels(
        model, sites, LoraKeyMap(model, loaded), kind.UNBATCHED, caches or CacheLimits()
    )
    encoding, decoding = split_vae(loaded["vae"])
    total = sum(stored_bytes(loaded[name]) for name in here)
    bar = tqdm(desc=f"Loading {model.name}", total=total, unit="B", unit_scale=True, mininterval=1)

    def stage(component: str, module: nn.Module, name: str = "") -> Stage:
        name = name or component
        if isinstance(devices := sites[component], RemoteDevice):
            return devices.remote_stage(name, input_spec(module))
        return place_stage(
            name,
            module,
            devices,
            overflows_fp16=model.overflows(component),
            compact=parts[component].header.compact or model.compact,
            side_stream=component != "diffusion",
            activations_per_value=activations_per_value(name, model),
            progress=bar.update,
        )

    with bar:
        encoders = []
        for name, (spec, _) in zip(text_encoder_names(model), model.encoders, strict=True):
            placed = stage(name, _CLIPS.get(spec.kind, SentenceEncoder)(loaded[name]))
            encoders.append(TextEncoder(placed, spec, tokenizer))
        diffusion = stage("diffusion", kind(loaded["diffusion"]))
        encode = stage("vae", encoding, "vae_encode")
        decode = stage("vae", decoding, "vae_decode")
        enlarger = None
        if upscaler:
            enlarger = PlacedUpscaler(stage("upscaler", loaded["upscaler"]), upscaler.scale)
    return Pipeline(
        model=_decide_prediction(model, diffusion),
        text_encoders=encoders,
        diffusion=diffusion,
        vae_encode=encode,
        vae_decode=decode,
        upscaler=enlarger,
        aux_models=aux_models,
        max_native_size=max_native_size,
    )
