"""Says in words what a file holds, and which flag takes it."""

from pipelines.checkpoints import detection
from pipelines.configs import text_encoders, vaes
from pipelines.configs.upscalers import read_upscaler
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import EncoderSpec

_ENCODER_FLAGS = {"clip": "--clip-l or --clip-g", "t5": "--t5xxl", "vision": "--clip-vision"}


def flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def wanted(spec: EncoderSpec | None) -> str:
    """A family's text encoder, or else its VAE."""
    if spec is None:
        return "VAE"
    if spec.kind == "vision":
        return "CLIP vision encoder"
    size = {"clip_l": "-H" if spec.open_clip else "-L", "clip_g": "-G"}.get(spec.slot, "")
    return f"{text_encoders.LABELS[spec.kind]}{size} text encoder"


def kind_of(header: CheckpointIndex) -> str | None:
    if kind := detection.companion_kind(header) or detection.unsupported_kind(header):
        return kind
    if found := detection.denoiser(header):
        return f"{found[0].label}, which goes with --model or --diffusion-model"
    if vae := vaes.vae(header):
        return f"a VAE with {vaes.latent_channels(vae)} channels, which goes with --vae"
    if encoder := text_encoders.encoder_kind(header):
        flags = _ENCODER_FLAGS.get(encoder, "--llm")
        kind = "CLIP vision" if encoder == "vision" else f"{text_encoders.LABELS[encoder]} text"
        return f"a {kind} encoder, which goes with {flags}"
    try:
        return f"an upscaler by {read_upscaler(header).scale}, which goes with --upscaler"
    except ModelError:
        return None
