"""The two halves of a VAE. Encoding gives the posterior's mean, and so spends no seed's noise."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from pipelines.configs.vaes import TEMPORAL, is_video_vae
from pipelines.models.fusion import find_regions
from pipelines.specs.model import ComponentSpec


def build_vae(part: ComponentSpec) -> Any:
    if part.config.get("_class_name") == TEMPORAL:
        return diffusers.AutoencoderKLTemporalDecoder.from_config(part.config)
    if not is_video_vae(part):
        return diffusers.AutoencoderKL.from_config(part.config)
    vae = diffusers.AutoencoderKLQwenImage.from_config(part.config)
    for module in list(vae.modules()):
        if hasattr(module, "time_conv"):
            del module.time_conv
    return vae


class _Half(nn.Module):
    def __init__(self, *layers: nn.Module | None) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(layer for layer in layers if layer is not None))

    def forward(self, tile: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(tile),)

    def regions(self) -> list[nn.Module]:
        """Return the blocks to compile. Eager group norms take half of a decode's time."""
        return find_regions(self, ("FusedResnetBlock", "CompilableGroupNorm"))


class TinyDecoder(_Half):
    """TAESD and its siblings, which take a latent as the sampler has it."""


class _Frames(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, latents: Tensor) -> Tensor:
        rows, frames = latents.shape[:2]
        pixels: Tensor = self.decoder(
            latents.flatten(0, 1), latents.new_zeros(rows, frames), frames
        )
        return pixels.view(rows, frames, *pixels.shape[1:])


class _Mean(nn.Module):
    def forward(self, moments: Tensor) -> Tensor:
        return moments.chunk(2, dim=1)[0]


class _Affine(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale[:, None, None])
        self.register_buffer("shift", shift[:, None, None])

    def forward(self, latent: Tensor) -> Tensor:
        return (latent * self.scale + self.shift).to(latent.dtype)


class _FirstFrame(nn.Module):
    """A causal convolution sees zeros before the first frame, so only its last slice counts."""

    def __init__(self, causal: nn.Conv3d) -> None:
        super().__init__()
        side = causal.kernel_size[-1]
        self.conv = nn.Conv2d(
            causal.in_channels, causal.out_channels, side, padding=side // 2, device="meta"
        )
        self.conv.weight = nn.Parameter(causal.weight[:, :, -1].clone(), requires_grad=False)
        self.conv.bias = causal.bias

    def forward(self, video: Tensor) -> Tensor:
        frame: Tensor = self.conv(video.squeeze(2))
        return frame.unsqueeze(2)


def _for_stills(vae: Any) -> tuple[nn.Module, nn.Module]:
    for parent in list(vae.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Conv3d):
                setattr(parent, name, _FirstFrame(child))
    mean, spread = torch.tensor(vae.config.latents_mean), torch.tensor(vae.config.latents_std)
    to_video, to_still = nn.Unflatten(1, (-1, 1)), nn.Flatten(1, 2)
    standardise = _Affine(1 / spread, -mean / spread)
    return (
        _Half(to_video, vae.encoder, vae.quant_conv, to_still, _Mean(), standardise),
        _Half(_Affine(spread, mean), to_video, vae.post_quant_conv, vae.decoder, to_still),
    )


def split_vae(vae: Any) -> tuple[nn.Module, nn.Module]:
    """The encoder and the decoder."""
    if "z_dim" in vae.config:
        return _for_stills(vae)
    encoder = _Half(vae.encoder, vae.quant_conv, _Mean())
    if type(vae).__name__ == TEMPORAL:
        return encoder, _Half(_Frames(vae.decoder))
    return encoder, _Half(vae.post_quant_conv, vae.decoder)
