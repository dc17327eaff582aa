"""Release 1's functions that read one kind of network's config from a header."""

from collections.abc import Callable
from typing import Any

from pipelines.checkpoints import detection
from pipelines.errors import ModelError
from pipelines.families.registry import FAMILIES
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec, Config
from pipelines.specs.encoder_spec import EncoderSpec
from pipelines.specs.family import FamilySpec

Found = tuple[FamilySpec, ComponentSpec]

TEMPORAL = "AutoencoderKLTemporalDecoder"
_UNETS = ("sd1", "sd2", "sdxl", "sdxl_refiner")


def _detect(names: tuple[str, ...], header: CheckpointIndex, config: Config | None) -> Found:
    for name in names:
        if part := FAMILIES[name].detect(header, config):
            return FAMILIES[name], part
    raise ModelError(f"{header.path}: it is not {FAMILIES[names[-1]].label}")


def _reader(*names: str) -> Callable[[CheckpointIndex], Found]:
    return lambda header: _detect(names, header, None)


flux = _reader("chroma", "flux_schnell", "flux")
sd3 = _reader("sd3")
pixart = _reader("pixart_alpha", "pixart")
qwen_image = _reader("qwen_image")
z_image = _reader("z_image")
unet = _reader(*_UNETS)
video_unet = _reader("svd")


def configured_unet(header: CheckpointIndex, config: Config) -> Found:
    """Read a UNet that has a folder's config."""
    return _detect(_UNETS, header, config)


def encoder_kind(header: CheckpointIndex) -> str | None:
    """Return the name of an encoder's architecture."""
    architecture = detection.encoder_architecture(header)
    return architecture.kind if architecture else None


def text_encoder(
    header: CheckpointIndex, encoder: EncoderSpec, config: Config | None = None
) -> ComponentSpec:
    """Read an encoder."""
    return encoder.architecture.read(header, encoder, config)


def text_width(part: ComponentSpec) -> int:
    """Return the width of an encoder's output."""
    config: Any = part.config
    if "patch_size" in config:
        return int(config["projection_dim"])
    return int(config.get("d_model") or config["hidden_size"])


def is_video_vae(part: ComponentSpec) -> bool:
    """Say whether a VAE is the causal 3D one."""
    return "z_dim" in part.config


def latent_channels(part: ComponentSpec) -> int:
    """Return the number of channels in a VAE's latents."""
    return int(part.config.get("z_dim") or part.config.get("latent_channels", 4))
