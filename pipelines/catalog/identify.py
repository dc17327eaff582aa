"""Says what model a file or folder holds, from headers alone."""

import re
from dataclasses import replace
from pathlib import Path

from pipelines.catalog import configs, folders
from pipelines.catalog.errors import ModelError
from pipelines.catalog.families import FAMILIES, Family
from pipelines.catalog.headers import read_header
from pipelines.catalog.parts import Model, Part, Prediction
from pipelines.catalog.stored import Header

UNET, VAE = "model.diffusion_model.", "first_stage_model."
_BAGGAGE = (
    r"model_ema\.|embedding_manager\.|denoiser\.|v_pred$|ztsnr$|posterior_"
    r"|\w*(alphas_cumprod\w*|betas|logvar|lvlb_weights|sigmas)$"
    r"|ddim_|(cond_stage_model|conditioner\.embedders\.\d)\.(logit_scale|text_projection)"
    r"|.*\.position_ids$"
)
_LOOKALIKES = {
    r"lora_(down|A)|hada_w1|lokr_w1": "a LoRA",
    r"input_hint_block|controlnet_cond_embedding": "a ControlNet",
    r"double_blocks|joint_blocks": "a FLUX or SD3 model",
    r"^decoder\.conv_in": "a VAE, which goes with --vae",
    r"^(conv_first|body\.0|model\.0)\.": "an upscaler, which goes with --upscaler",
    r"^(input_blocks|down_blocks)\.": "a UNet without its text encoder",
}


def _family(header: Header) -> tuple[Family, list[str]]:
    """The family, and the prefix of each of its text encoders."""
    if not header.has(f"{UNET}input_blocks."):
        names = "\n".join(header.tensors)
        kinds = [kind for mark, kind in _LOOKALIKES.items() if re.search(mark, names, re.MULTILINE)]
        hint = f"; it looks like {kinds[0]}" if kinds else ""
        raise ModelError(f"{header.path}: not an SD 1.x, SD 2.x or SDXL checkpoint{hint}")
    for family in FAMILIES:
        prefixes = [next(filter(header.has, e.prefixes), "") for e in family.encoders]
        if all(prefixes) and family.size_conditioned == header.has(f"{UNET}label_emb."):
            return family, prefixes
    raise ModelError(f"{header.path}: it holds a UNet, but not the text encoders that go with it")


def _marked_prediction(header: Header) -> Prediction | None:
    stated = header.metadata.get("modelspec.prediction_type")
    if "v_pred" in header or stated == "v":
        return "v"
    return "epsilon" if stated == "epsilon" else None


def read_checkpoint(header: Header, vae: Part | None = None) -> Model:
    family, prefixes = _family(header)
    known = (UNET, VAE, *prefixes)
    header.refuse(name for name in header.without(_BAGGAGE).tensors if not name.startswith(known))
    if vae is None and not header.has(VAE):
        raise ModelError(f"{header.path}: it holds no VAE; supply one with --vae")
    return Model(
        name=header.path.stem,
        family=family,
        text_encoders=tuple(
            configs.text_encoder_part(header.under(prefix), encoder)
            for prefix, encoder in zip(prefixes, family.encoders, strict=True)
        ),
        diffusion=configs.unet_part(header.under(UNET), family),
        vae=vae or configs.vae_part(header.under(VAE)),
        latent_scale=family.latent_scale,
        prediction=_marked_prediction(header),
        zero_snr="ztsnr" in header,
    )


def identify_vae(path: Path) -> Part:
    if path.is_dir():
        folder = path / "vae" if (path / "vae").is_dir() else path
        return configs.vae_part(*folders.read_component(folder))
    header = read_header(path)
    return configs.vae_part(header.under(VAE) if header.has(VAE) else header)


def identify(path: Path, vae_path: Path | None = None) -> Model:
    vae = identify_vae(vae_path) if vae_path else None
    model = (
        folders.read_folder(path, vae) if path.is_dir() else read_checkpoint(read_header(path), vae)
    )
    inputs = model.diffusion.config.get("in_channels", 4)
    if inputs not in (4, 9):
        raise ModelError(
            f"{path}: its UNet takes {inputs} channels; 4, or 9 for inpainting, are supported"
        )
    text_width = sum(part.config["hidden_size"] for part in model.text_encoders)
    if text_width != model.diffusion.config.get("cross_attention_dim"):
        raise ModelError(f"{path}: its text encoders and its UNet are from different models")
    shape = model.vae.config
    if (shape.get("latent_channels", 4), len(shape.get("block_out_channels", ()))) != (4, 4):
        raise ModelError(
            f"{model.vae.header.path}: this VAE is for another family than {model.family.name}"
        )
    return replace(model, vae_name=vae_path.name if vae_path else None)
