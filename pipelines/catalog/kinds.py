"""Says in words what a file holds, and which flag takes it."""

from pipelines.catalog.configs import denoisers, encoders, vaes
from pipelines.catalog.errors import ModelError
from pipelines.catalog.families import Encoder
from pipelines.catalog.stored import Header
from pipelines.catalog.upscalers import read_upscaler

_ENCODER_FLAGS = {"clip": "--clip-l or --clip-g", "t5": "--t5xxl", "vision": "--clip-vision"}


def flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def wanted(facts: Encoder | None) -> str:
    """A family's text encoder, or else its VAE."""
    if facts is None:
        return "VAE"
    if facts.kind == "vision":
        return "CLIP vision encoder"
    size = {"clip_l": "-H" if facts.open_clip else "-L", "clip_g": "-G"}.get(facts.slot, "")
    return f"{encoders.LABELS[facts.kind]}{size} text encoder"


def kind_of(header: Header) -> str | None:
    if kind := denoisers.companion_kind(header) or denoisers.unsupported_kind(header):
        return kind
    if found := denoisers.denoiser(header):
        return f"{found[0].label}, which goes with --model or --diffusion-model"
    if vae := vaes.vae(header):
        return f"a VAE with {vaes.latent_channels(vae)} channels, which goes with --vae"
    if encoder := encoders.encoder_kind(header):
        flags = _ENCODER_FLAGS.get(encoder, "--llm")
        kind = "CLIP vision" if encoder == "vision" else f"{encoders.LABELS[encoder]} text"
        return f"a {kind} encoder, which goes with {flags}"
    try:
        return f"an upscaler by {read_upscaler(header).scale}, which goes with --upscaler"
    except ModelError:
        return None
