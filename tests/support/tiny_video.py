"""A small random Stable Video Diffusion."""

from functools import cache

import diffusers

from benchmarks import weights
from pipelines.checkpoints.identify import UNET, VAE
from pipelines.families.svd.spec import CONDITIONING_VAE
from tests.support.aux_files import saved, vision_encoder


@cache
def networks():
    unet = diffusers.UNetSpatioTemporalConditionModel(
        block_out_channels=(64, 64),
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        layers_per_block=1,
        cross_attention_dim=64,
        num_attention_heads=(1, 1),
        num_frames=3,
    )
    vae = diffusers.AutoencoderKLTemporalDecoder(
        block_out_channels=(32,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        layers_per_block=2,
    )
    built = {"unet": weights.randomize(unet, "unet"), "vae": weights.randomize(vae, "vae")}
    return built | {"image_encoder": vision_encoder(hidden_act="gelu")}


def checkpoint(path):
    unet, vae, eye = networks().values()
    halves = weights.export_tensors(vae, vae.config, "svd_vae")
    parts = {
        UNET: weights.export_tensors(unet, unet.config, "svd_unet"),
        VAE: {name: tensor for name, tensor in halves.items() if name.startswith("decoder.")},
        CONDITIONING_VAE: {k: v for k, v in halves.items() if not k.startswith("decoder.")},
        "conditioner.embedders.0.open_clip.model.visual.": weights.export_tensors(
            eye, {}, "open_clip_vision"
        ),
    }
    return saved({p + k: v for p, tensors in parts.items() for k, v in tensors.items()}, path).path


def folder(path):
    for name, network in networks().items():
        network.save_pretrained(path / name)
    return path
