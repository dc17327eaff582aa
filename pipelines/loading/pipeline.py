"""Loads a model's components onto their devices."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from devices.layers.modules import stored_bytes
from devices.placement import Stack, place
from pipelines.checkpoints.memory import activations_per_value
from pipelines.engine.calls import Stage
from pipelines.engine.remote import Elsewhere, Sites
from pipelines.families.base import code_of
from pipelines.loading.aux_models import Extras, PlacedUpscaler
from pipelines.lora.key_map import Targets
from pipelines.models import esrgan
from pipelines.models.fusion import tune
from pipelines.models.text_encoders import ClipEncoder, SentenceEncoder, build_encoder
from pipelines.models.vaes import build_vae, halves
from pipelines.models.vision import VisionEncoder
from pipelines.specs.model import Model, Prediction, Upscaler, components, text_encoder_names
from pipelines.tasks import Caches
from pipelines.text.encoder import TextEncoder
from pipelines.text.tokenizers import tokenizer_of
from pipelines.weights.state_dict import build_empty, fill
from pipelines.weights.tensor_reader import Files

log = logging.getLogger(__name__)

_CLIPS = {"clip": ClipEncoder, "vision": VisionEncoder}


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    model: Model  # its prediction is decided
    text_encoders: list[TextEncoder]
    diffusion: Stage
    vae_encode: Stage
    vae_decode: Stage
    upscaler: PlacedUpscaler | None
    extras: Extras
    max_native_size: int | None

    @property
    def stages(self) -> dict[str, Stage]:
        own = [each.stage for each in (*self.text_encoders, self.upscaler) if each]
        return {s.name: s for s in (*own, self.diffusion, self.vae_encode, self.vae_decode)}


def empty_networks(model: Model, upscaler: Upscaler | None) -> dict[str, nn.Module]:
    builders: dict[str, Callable[[], nn.Module]] = {
        name: partial(build_encoder, facts, part.config)
        for name, (facts, part) in zip(text_encoder_names(model), model.encoders, strict=True)
    }
    denoiser = code_of(model.family.name).DENOISER
    builders["diffusion"] = partial(denoiser.build, model.diffusion.config)
    builders["vae"] = partial(build_vae, model.vae)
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
    sites: Sites,
    upscaler: Upscaler | None = None,
    max_native_size: int | None = None,
    caches: Caches | None = None,
) -> Pipeline:
    """`sites` says where each component goes. Only the denoiser may have more than one."""
    parts, files, family = components(model, upscaler), Files(), model.family
    tokenizer = tokenizer_of(model) if model.tokenizer_kind else None
    # Every part is checked before any is uploaded, which is the slow half.
    loaded = empty_networks(model, upscaler)
    here = [name for name in loaded if not isinstance(sites[name], Elsewhere)]
    for name in here:
        fill(loaded[name], parts[name], files.read)
    kind = code_of(family.name).DENOISER
    extras = Extras(model, sites, Targets(model, loaded), kind.UNBATCHED, caches or Caches())
    encoding, decoding = halves(loaded["vae"])
    total = sum(stored_bytes(loaded[name]) for name in here)
    bar = tqdm(desc=f"Loading {model.name}", total=total, unit="B", unit_scale=True, mininterval=1)

    def stage(component: str, module: nn.Module, name: str = "", **needs: Any) -> Stage:
        if isinstance(site := sites[component], Elsewhere):
            return site.stage(name or component, family.masks_text)
        tune(module)
        compact = parts[component].header.compact or model.compact
        needs["wide_range"] = model.overflows(component)
        needs["aside"] = component != "diffusion"
        runner = place(module, site, compact=compact, progress=bar.update, **needs)
        room, growth = site[0].room, activations_per_value(name or component, model)
        most = int(room / growth / runner.dtype.itemsize) if room is not None and growth else None
        device = runner.runtime.device.name
        return Stage(name or component, device, runner, family.masks_text, most, runner.aside)

    with bar:
        encoders = []
        for name, (facts, _) in zip(text_encoder_names(model), model.encoders, strict=True):
            placed = stage(name, _CLIPS.get(facts.kind, SentenceEncoder)(loaded[name]))
            encoders.append(TextEncoder(placed, facts, tokenizer))
        denoiser = kind(loaded["diffusion"])
        diffusion = stage(
            "diffusion",
            denoiser,
            stack=Stack(denoiser.network, denoiser.blocks(), lambda: denoiser.steered),
            repeated=denoiser.RECORDABLE,
            regions=denoiser.regions(),
            exact_inputs=denoiser.EXACT_INPUTS,
        )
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
        extras=extras,
        max_native_size=max_native_size,
    )
