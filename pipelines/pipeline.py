"""Loads a model's components onto their devices."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from devices.runtime import Runtime
from pipelines import esrgan, networks
from pipelines.calls import Stage
from pipelines.catalog.parts import Model, Prediction, Upscaler, components, text_encoder_names
from pipelines.sampling.levels import NoiseLevels
from pipelines.text import Clip
from pipelines.weights.files import Files
from pipelines.weights.loading import build_empty, fill

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlacedUpscaler:
    stage: Stage
    scale: int


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    model: Model  # its prediction is decided
    text_encoders: list[Clip]
    diffusion: Stage
    vae_encode: Stage
    vae_decode: Stage
    upscaler: PlacedUpscaler | None
    levels: NoiseLevels
    max_native_size: int | None


def empty_networks(model: Model, upscaler: Upscaler | None) -> dict[str, nn.Module]:
    builders: dict[str, Callable[[], nn.Module]] = {
        name: partial(networks.build_clip, part.config, facts.projected)
        for name, part, facts in zip(
            text_encoder_names(model), model.text_encoders, model.family.encoders, strict=True
        )
    }
    builders["diffusion"] = partial(networks.build_unet, model.diffusion.config)
    builders["vae"] = partial(networks.build_vae, model.vae.config)
    if upscaler:
        architecture = esrgan.ARCHITECTURES[upscaler.architecture]
        builders["upscaler"] = partial(architecture, **upscaler.part.config)
    return {name: build_empty(build) for name, build in builders.items()}


def probe_prediction(model: Model, diffusion: Stage) -> Prediction:
    """At the highest noise an epsilon model returns nearly its input; a velocity model does not.

    The inputs and the threshold are those that A1111 and stable-diffusion.cpp use.
    """
    latent = torch.zeros(1, 9 if model.inpaints else 4, 8, 8)
    latent[:, :4] = 0.5
    context = torch.full((1, 2, model.diffusion.config["cross_attention_dim"]), 0.5)
    (output,) = diffusion.run(latent=latent, timestep=torch.tensor([999.0]), context=context)
    return "v" if (output - 0.5).mean() < -1 else "epsilon"


def _decide_prediction(model: Model, diffusion: Stage) -> Model:
    if model.prediction is not None:
        return model
    probes = model.family.probes_prediction
    prediction = probe_prediction(model, diffusion) if probes else "epsilon"
    reason = "found by a probe pass" if probes else "the family's default"
    log.info("Prediction type: %s (%s; --prediction overrides it)", prediction, reason)
    return replace(model, prediction=prediction)


def load_pipeline(
    model: Model,
    runtimes: Mapping[str, Runtime],
    upscaler: Upscaler | None = None,
    max_native_size: int | None = None,
) -> Pipeline:
    """`runtimes` gives each component's device."""
    parts, files = components(model, upscaler), Files()
    # Every part is checked before any is uploaded, which is the slow half.
    loaded = {
        name: fill(network, parts[name], files.read)
        for name, network in empty_networks(model, upscaler).items()
    }
    total = sum(weight.nbytes for network in loaded.values() for weight in network.parameters())
    bar = tqdm(desc=f"Loading {model.name}", total=total, unit="B", unit_scale=True, mininterval=1)

    def place(component: str, module: nn.Module, name: str = "", **needs: Any) -> Stage:
        runtime = runtimes[component]
        runner = runtime.place(module, progress=bar.update, **needs)
        return Stage(name or component, runtime.device.name, runner)

    with bar:
        encoders = [
            Clip(place(name, networks.TextEncoder(loaded[name])), facts)
            for name, facts in zip(text_encoder_names(model), model.family.encoders, strict=True)
        ]
        denoiser = networks.Denoiser(loaded["diffusion"])
        diffusion = place("diffusion", denoiser, repeated=True, exact_inputs=denoiser.EXACT_INPUTS)
        encode = place("vae", networks.VaeEncoder(loaded["vae"]), "vae_encode", wide_range=True)
        decode = place("vae", networks.VaeDecoder(loaded["vae"]), "vae_decode", wide_range=True)
        enlarger = None
        if upscaler:
            enlarger = PlacedUpscaler(place("upscaler", loaded["upscaler"]), upscaler.scale)
    return Pipeline(
        model=_decide_prediction(model, diffusion),
        text_encoders=encoders,
        diffusion=diffusion,
        vae_encode=encode,
        vae_decode=decode,
        upscaler=enlarger,
        levels=NoiseLevels(model.betas, model.zero_snr),
        max_native_size=max_native_size,
    )
