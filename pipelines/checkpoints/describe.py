"""Says in words what a file holds, and which flag takes it."""

from pipelines.checkpoints import detection
from pipelines.configs.upscalers import read_upscaler
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.encoder_spec import EncoderSpec


def flag(setting: str) -> str:
    """Return the command-line flag for a setting."""
    return f"--{setting.replace('_', '-')}"


def part_label(spec: EncoderSpec | None) -> str:
    """Name one of a family's encoders, or for None its VAE."""
    return spec.label if spec else "VAE"


def kind_of(header: CheckpointIndex) -> str | None:
    """Describe what a file holds. None if it is nothing that we know."""
    if kind := detection.companion_kind(header) or detection.unsupported_kind(header):
        return kind
    if found := detection.denoiser(header):
        family, _ = found
        return f"{family.label}, which goes with --model or --diffusion-model"
    vae = detection.vae_architecture(header)
    if vae and (part := vae.read(header, None)):
        return f"a VAE with {vae.shape(part.config).channels} channels, which goes with --vae"
    if encoder := detection.encoder_architecture(header):
        label = f"{encoder.label} text" if encoder.reads_text else encoder.label
        return f"a {label} encoder, which goes with {' or '.join(map(flag, encoder.slots))}"
    try:
        return f"an upscaler by {read_upscaler(header).scale}, which goes with --upscaler"
    except ModelError:
        return None
