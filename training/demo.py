"""Train the demo model, a miniature SD 1, and its adapters: `python -m training.demo`."""

import argparse
import json
import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from instant_clip_tokenizer import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel

from training.adapters import train_controlnet, train_lora
from training.optimise import fit
from training.shapes import Scene, tokens

SIZES = [(64, 64)] * 6 + [(64, 48), (48, 64), (64, 40), (40, 64), (48, 48), (32, 32)]
TEXT_WIDTH = 32
# Predicting velocity teaches a small network layout and colour far sooner than noise does.
SCHEDULER = {
    "_class_name": "EulerDiscreteScheduler",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "num_train_timesteps": 1000,
    "prediction_type": "v_prediction",
}


def pictures(scenes: list[Scene], size: tuple[int, int], rng: random.Random) -> Tensor:
    pixels = np.stack([np.asarray(scene.draw(*size, rng)) for scene in scenes])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def train_vae(steps: int, rng: random.Random) -> Any:
    vae = AutoencoderKL(
        block_out_channels=(16, 24, 32, 48),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=4,
        force_upcast=False,
    )

    def batch(count: int) -> Tensor:
        return pictures([Scene.pick(rng) for _ in range(count)], rng.choice(SIZES), rng)

    def loss() -> Tensor:
        wanted = batch(8)
        posterior = vae.encode(wanted).latent_dist
        # Extra noise makes the decoder forgive the denoiser's small errors.
        latent = posterior.sample() + 0.1 * torch.randn_like(posterior.mean)
        drawn = vae.decode(latent).sample
        error = functional.mse_loss(drawn, wanted) + 0.3 * functional.l1_loss(drawn, wanted)
        # Left free, the encoder keeps colour in faint signals that slight noise drowns.
        thumbnail = 2 * functional.avg_pool2d(wanted, 8) - 1
        drift = functional.mse_loss(posterior.mean[:, :3], thumbnail)
        return torch.add(error + 0.3 * drift, 2e-5 * posterior.kl().mean())

    fit("vae", vae, loss, steps, 4e-3)
    with torch.no_grad():
        spread = torch.cat([vae.encode(batch(32)).latent_dist.mean.flatten() for _ in range(8)])
    vae.register_to_config(scaling_factor=round(1 / spread.std().item(), 4))
    return vae


def train_denoiser(vae: Any, steps: int, rng: random.Random) -> tuple[Any, Any]:
    text = CLIPTextModel(
        CLIPTextConfig(
            hidden_size=TEXT_WIDTH,
            intermediate_size=2 * TEXT_WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
    )
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(64, 96),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    tokenizer = Tokenizer()
    signal = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0).view(-1, 1, 1, 1)
    encoded: dict[tuple[int, int], list[tuple[Scene, Tensor]]] = {size: [] for size in SIZES}
    with torch.no_grad():
        for size in SIZES * 8:
            scenes = [Scene.pick(rng) for _ in range(64)]
            latents = vae.encode(pictures(scenes, size, rng)).latent_dist.mean
            encoded[size] += zip(scenes, latents * vae.config.scaling_factor, strict=True)

    def loss() -> Tensor:
        chosen = rng.sample(encoded[rng.choice(SIZES)], 24)
        clean = torch.stack([latent for _, latent in chosen])
        times = (torch.rand(len(chosen)) ** 0.7 * 1000).long()  # the prompt acts at high noise
        # At low noise most captions are wrong. Otherwise it learns to trust the prompt over the
        # picture, and img2img redraws everything at any strength.
        told = [
            Scene.pick(rng) if rng.random() < (550 - time) / 300 else scene
            for (scene, _), time in zip(chosen, times.tolist(), strict=True)
        ]
        ids = torch.tensor([tokens(scene, tokenizer, rng) for scene in told])
        keep, drown = signal[times].sqrt(), (1 - signal[times]).sqrt()
        noise = torch.randn_like(clean)
        velocity = unet(keep * clean + drown * noise, times, text(ids).last_hidden_state).sample
        return functional.mse_loss(velocity, keep * noise - drown * clean)

    fit("denoiser", nn.ModuleList([text, unet]), loss, steps, 3e-3)
    return text, unet


def train_model(folder: Path, vae_steps: int, steps: int, rng: random.Random) -> None:
    vae = train_vae(vae_steps, rng)
    text, unet = train_denoiser(vae, steps, rng)
    for name, network in {"vae": vae, "text_encoder": text, "unet": unet}.items():
        network.half().save_pretrained(folder / name)
    (folder / "scheduler").mkdir(exist_ok=True)
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(SCHEDULER, indent=2))
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusionPipeline"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("pipelines/demo"))
    parser.add_argument("--only", choices=["model", "lora", "controlnet"])
    parser.add_argument("--vae-steps", type=int, default=1800)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--adapter-steps", type=int, default=700)
    args = parser.parse_args()
    for part, train in {
        "model": partial(train_model, args.out, args.vae_steps, args.steps),
        "lora": partial(train_lora, args.out, args.adapter_steps),
        "controlnet": partial(train_controlnet, args.out, args.adapter_steps),
    }.items():
        if args.only in (None, part):
            torch.manual_seed(0)
            train(random.Random(0))


if __name__ == "__main__":
    main()
