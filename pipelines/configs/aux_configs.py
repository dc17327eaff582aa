"""Textual inversions, tiny decoders and PhotoMaker, checked against the model."""

from dataclasses import dataclass

from pipelines.configs.text_encoders import text_width, vision
from pipelines.errors import AdapterError
from pipelines.formats.index import CheckpointIndex, TensorInfo
from pipelines.specs.model import ComponentSpec, ModelSpec
from pipelines.text.prompts import CHUNK_TOKENS


def embedding(header: CheckpointIndex, model: ModelSpec) -> list[TensorInfo]:
    """The vectors for each of the model's CLIPs."""
    clips = [(spec.slot, text_width(part)) for spec, part in model.encoders if spec.kind == "clip"]
    lone = list(header.tensors.values()) if len(header.tensors) == 1 else []
    found = [header[slot] for slot, _ in clips if slot in header] or lone
    if not found or not all(len(stored.shape) in (1, 2) and stored.values for stored in found):
        raise AdapterError("it is not a textual inversion")
    widths = [stored.shape[-1] for stored in found]
    strays = "clip_g" in header and model.family.name in ("sd1", "sd2")
    if strays or widths != [width for _, width in clips]:
        raise AdapterError(f"it is for another family than {model.family.label}")
    counts = {stored.values // stored.shape[-1] for stored in found}
    if len(counts) > 1 or max(counts) > CHUNK_TOKENS:
        raise AdapterError(f"it must have up to {CHUNK_TOKENS} vectors, as many for each encoder")
    return found


def tiny_decoder(header: CheckpointIndex, model: ModelSpec) -> ComponentSpec:
    header = header.inside(["decoder.layers.", "taesd_decoder.", "decoder."])
    shifted = "0.weight" not in header  # its maker counts the clamp at the start as a layer
    first = f"{int(shifted)}.weight"
    if first not in header or not header.has(f"{2 + shifted}.conv.0."):
        raise AdapterError("it is not a decoder of the TAESD family")
    channels = header.side(first, 1)
    if channels != model.family.latent_channels or model.family.video_vae:
        raise AdapterError(f"it is for another family than {model.family.label}")
    config = {"latent_channels": channels, "decoder_block_out_channels": [header.side(first)] * 4}
    return ComponentSpec(config, header, "taesd" if shifted else "taesd_diffusers")


@dataclass(frozen=True)
class PhotoMakerFile:
    encoder: ComponentSpec
    lora: CheckpointIndex


def photomaker(header: CheckpointIndex, model: ModelSpec) -> PhotoMakerFile:
    """As its makers save it, or as stable-diffusion.cpp's users have it."""
    header = header.inside(["pmid."])
    lora = header.under("lora_weights.")
    encoder = header.inside(["id_encoder."]).without(r"unet\.|.*\.position_ids$")
    if not lora.tensors:
        lora = header.without(r"(?!unet\.)")
    if encoder.has("qformer_perceiver."):
        raise AdapterError("it is PhotoMaker v2, and only v1 is supported")
    if not encoder.has("fuse_module.") or not lora.tensors:
        raise AdapterError("it is not a PhotoMaker file")
    width = encoder.side("fuse_module.layer_norm.weight")
    if model.family.name != "sdxl" or width != model.diffusion.config["cross_attention_dim"]:
        raise AdapterError(f"it is for SDXL, and the model is {model.family.label}")
    part = vision(encoder)
    return PhotoMakerFile(
        ComponentSpec(part.config | {"text_width": width}, encoder, "photomaker"), lora
    )
