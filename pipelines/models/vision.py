"""CLIP's vision encoder, alone and as PhotoMaker's encoder of identities (Li et al. 2023)."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from pipelines.specs.model import Config

_MEAN = torch.tensor([0.48145466, 0.4578275, 0.40821073])[:, None, None]
_STD = torch.tensor([0.26862954, 0.26130258, 0.27577711])[:, None, None]


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert pixels from 0 to 1 into the range that CLIP was trained on."""
    return (pixels - _MEAN) / _STD


def build_vision(config: Config) -> Any:
    """Build CLIP's vision encoder."""
    return transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**config))


class VisionEncoder(nn.Module):
    """Returns CLIP's embedding of an image."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return (self.network(pixel_values=pixels).image_embeds,)


class _Mlp(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.layernorm = nn.LayerNorm(inputs)
        self.fc1 = nn.Linear(inputs, width)
        self.fc2 = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.fc2(functional.gelu(self.fc1(self.layernorm(x))))
        return output


class IdentityEncoder(nn.Module):
    """Fuses a photo into the hidden state of the word that it shows."""

    def __init__(self, text_width: int, **config: Any) -> None:
        super().__init__()
        self.clip = build_vision(config)
        rest = text_width - config["projection_dim"]
        self.visual_projection_2 = nn.Linear(config["hidden_size"], rest, bias=False)
        self.fuse_module = nn.ModuleDict(
            {
                "mlp1": _Mlp(2 * text_width, text_width),
                "mlp2": _Mlp(text_width, text_width),
                "layer_norm": nn.LayerNorm(text_width),
            }
        )

    def forward(self, pixels: Tensor, word: Tensor) -> tuple[Tensor, ...]:
        fuse = self.fuse_module
        pooled = self.clip.vision_model(pixel_values=pixels).pooler_output
        features = [word, self.clip.visual_projection(pooled), self.visual_projection_2(pooled)]
        state = word + fuse["mlp1"](torch.cat(features, dim=1))
        return (fuse["layer_norm"](state + fuse["mlp2"](state)),)
