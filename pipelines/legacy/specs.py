"""Release 1's flat facts about families and encoders, in terms of today's specs."""

from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal

from pipelines.configs import clip, clip_vision, qwen, t5
from pipelines.configs.causal_vae import CAUSAL_3D_VAE
from pipelines.configs.vaes import KL_VAE
from pipelines.families.registry import FAMILIES, TOKENIZERS
from pipelines.specs.latent_format import LatentFormat
from pipelines.specs.vae_spec import VaeSpec
from pipelines.text import llm_tokens

Slot = Literal["clip_l", "clip_g", "t5xxl", "llm", "clip_vision"]
EncoderKind = Literal["clip", "t5", "qwen2", "qwen3", "vision"]

_ARCHITECTURES = {
    each.kind: each for each in (clip.CLIP, t5.T5, qwen.QWEN2, qwen.QWEN3, clip_vision.CLIP_VISION)
}
LABELS = {kind: each.label for kind, each in _ARCHITECTURES.items() if each.reads_text}
LANDMARKS = {name: spec.landmark for name, spec in TOKENIZERS.items()}

latent_channels = property(attrgetter("latent_format.channels"))
latent_scale = property(attrgetter("latent_format.scale"))
latent_shift = property(attrgetter("latent_format.shift"))
video_vae = property(lambda family: family.vae.architecture == CAUSAL_3D_VAE)
skips_layers = property(lambda family: family.supports("slg"))
heads = property(lambda family: 8 if family.name == "sd1" else None)
size_conditioned = property(lambda family: family.name.startswith("sdxl"))


def _usual_encoder(kind: str) -> Any:
    encoders = (encoder for family in FAMILIES.values() for encoder in family.encoders)
    return next(encoder for encoder in encoders if encoder.kind == kind)


def encoder_fields(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of an `EncoderSpec` that release 1 derived from its kind."""
    usual = _usual_encoder(kind)
    names = ("architecture", "comfyui_name", "lora_prefixes", "system_prompt")
    variants = {"clip_l": "H" if given.get("open_clip") else "L", "clip_g": "G"}
    variant = variants.get(given["slot"], "")
    return {name: getattr(usual, name) for name in names} | {"variant": variant}


def complete_family(arguments: dict[str, Any]) -> None:
    """Rewrite a `Family`'s old arguments in place, and add those that release 1 did not have."""
    if "detect" not in arguments:
        # Release 1 took a family's code, and its detection, from its name.
        similar = FAMILIES["sd1" if arguments.get("unet") else "flux"]
        like = FAMILIES.get(arguments["name"], similar)
        for name in ("model_module", "detect", "activations", "controlnet", "features"):
            arguments[name] = getattr(like, name)
        arguments["vae"] = like.vae
        arguments["latent_format"] = replace(
            LatentFormat(channels=16, patch_size=2), frame_axis=like.latent_format.frame_axis
        )
    if "video_vae" in arguments:
        architecture = CAUSAL_3D_VAE if arguments.pop("video_vae") else KL_VAE
        if (architecture == CAUSAL_3D_VAE) != (arguments["vae"].architecture == CAUSAL_3D_VAE):
            arguments["vae"] = VaeSpec(architecture)
    if "skips_layers" in arguments:
        features = arguments["features"] - {"slg"}
        arguments["features"] = features | {"slg"} if arguments.pop("skips_layers") else features
    if isinstance(arguments.get("video"), bool):
        like = FAMILIES["svd" if arguments["video"] else "sd1"]
        arguments |= {"video": like.video, "tasks": like.tasks}
    # Only detection read these two, and only from the registered families.
    arguments.pop("heads", None)
    arguments.pop("size_conditioned", None)
    arguments.pop("masks_text", None)  # the denoiser's class now says so, and only batching differs


def chat_tokens(tokenizer: Any, kind: str, prompt: str) -> tuple[list[int], int]:
    """Tokenize a prompt with the system prompt that this kind of encoder had."""
    return llm_tokens.chat_tokens(tokenizer, prompt, _usual_encoder(kind).system_prompt)
