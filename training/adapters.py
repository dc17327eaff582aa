"""The demo's LoRA, which makes shapes hollow, and its ControlNet, which follows Canny edges."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from instant_clip_tokenizer import Tokenizer
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from transformers import CLIPTextModel

from training.optimise import fit
from training.shapes import Scene, tokens

RANK, SIDE, EXAMPLES, BATCH = 12, 64, 1536, 16
SIGNAL = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0).view(-1, 1, 1, 1)


class _LowRank(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(RANK, *weight.shape[1:]) / weight[0].numel() ** 0.5)
        self.up = nn.Parameter(torch.zeros(len(weight), RANK, *[1] * (weight.ndim - 2)))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.up.flatten(1) @ self.down.flatten(1)).view(weight.shape)


def _frozen(kind: Any, folder: Path) -> Any:
    return kind.from_pretrained(folder).float().requires_grad_(False)


def _channels_first(pictures: list[Any]) -> Tensor:
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255


def _velocity_loss(
    folder: Path, hollow: bool, predict: Callable[..., Tensor], rng: random.Random
) -> Callable[[], Tensor]:
    """`predict` takes noisy latents, timesteps, the captions' states and the pictures' edges."""
    vae, text = (
        _frozen(AutoencoderKL, folder / "vae"),
        _frozen(CLIPTextModel, folder / "text_encoder"),
    )
    scenes, tokenizer = [Scene.pick(rng) for _ in range(EXAMPLES)], Tokenizer()
    drawn = [
        np.asarray(scene.draw(SIDE, SIDE, rng, hollow=hollow, loose=not hollow)) for scene in scenes
    ]
    edges = _channels_first([Image.fromarray(cv2.Canny(p, 100, 200)).convert("RGB") for p in drawn])
    batches = (2 * _channels_first(drawn) - 1).split(64)
    latents = torch.cat([vae.encode(each).latent_dist.mean for each in batches])
    states = text(torch.tensor([tokens(scene, tokenizer, rng) for scene in scenes]))[0]

    def loss() -> Tensor:
        chosen, times = torch.randint(EXAMPLES, (BATCH,)), (torch.rand(BATCH) ** 0.7 * 1000).long()
        clean = latents[chosen] * vae.config.scaling_factor
        keep, drown, noise = (
            SIGNAL[times].sqrt(),
            (1 - SIGNAL[times]).sqrt(),
            torch.randn_like(clean),
        )
        velocity = predict(keep * clean + drown * noise, times, states[chosen], edges[chosen])
        return functional.mse_loss(velocity, keep * noise - drown * clean)

    return loss


def train_lora(folder: Path, steps: int, rng: random.Random) -> None:
    unet, pairs = _frozen(UNet2DConditionModel, folder / "unet"), nn.ModuleDict()
    for name, layer in list(unet.named_modules()):
        if name.endswith(("conv1", "conv2", "to_v", "to_out.0", "ff.net.2")):
            pairs[key := f"lora_unet_{name.replace('.', '_')}"] = _LowRank(layer.weight)
            parametrize.register_parametrization(layer, "weight", pairs[key])
    loss = _velocity_loss(folder, True, lambda x, t, states, _: unet(x, t, states).sample, rng)
    fit("lora", pairs, loss, steps, 1e-2)
    tensors = {
        f"{k.replace('.', '.lora_')}.weight": v.half() for k, v in pairs.state_dict().items()
    }
    (folder / "loras").mkdir(exist_ok=True)
    save_file(tensors, folder / "loras/hollow.safetensors")


def train_controlnet(folder: Path, steps: int, rng: random.Random) -> None:
    unet = _frozen(UNet2DConditionModel, folder / "unet")
    control = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 12, 24, 48))
    for layer in control.controlnet_cond_embedding.modules():
        if isinstance(layer, nn.Conv2d):  # as made, thin edges fade before they reach the latent
            nn.init.kaiming_normal_(layer.weight)

    def predict(x: Tensor, times: Tensor, states: Tensor, edges: Tensor) -> Any:
        down, middle = control(x, times, states, edges, return_dict=False)
        added = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return unet(x, times, states, **added).sample

    fit("controlnet", control, _velocity_loss(folder, False, predict, rng), steps, 3e-3)
    (folder / "controlnets").mkdir(exist_ok=True)
    save_file(control.half().state_dict(), folder / "controlnets/edges.safetensors")
