"""The networks of `diffusers` and `transformers`, as modules from tensors to tuples of tensors."""

from typing import Any

from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from pipelines.catalog.parts import Config
from pipelines.catalog.prompts import END, START


def build_unet(config: Config) -> Any:
    return UNet2DConditionModel.from_config(config)


def build_vae(config: Config) -> Any:
    return AutoencoderKL.from_config(config)


def build_clip(config: Config, projected: bool) -> Any:
    network = CLIPTextModelWithProjection if projected else CLIPTextModel
    return network(CLIPTextConfig(**config, bos_token_id=START, eos_token_id=END))


class TextEncoder(nn.Module):
    """Returns one layer's states, and the pooled vector if the encoder has a projection."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.clip = clip

    def forward(self, tokens: Tensor, layer: int, normalise: bool) -> tuple[Tensor, ...]:
        output = self.clip(input_ids=tokens, output_hidden_states=True)
        states = output.hidden_states[layer]
        if normalise:
            states = getattr(self.clip, "text_model", self.clip).final_layer_norm(states)
        return (states, output.text_embeds) if "text_embeds" in output else (states,)


class Denoiser(nn.Module):
    EXACT_INPUTS = ("timestep", "sizes")

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet

    def forward(
        self,
        latent: Tensor,
        timestep: Tensor,
        context: Tensor,
        context_mask: Tensor | None = None,
        pooled: Tensor | None = None,
        sizes: Tensor | None = None,
        guidance: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        output: tuple[Tensor, ...] = self.unet(
            latent,
            timestep,
            context,
            encoder_attention_mask=context_mask,
            added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes},
            timestep_cond=guidance,
            return_dict=False,
        )
        return output


class VaeEncoder(nn.Module):
    """Returns the posterior's mean, so that encoding spends none of the seed's noise."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(vae.encoder, vae.quant_conv or nn.Identity())

    def forward(self, tile: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(tile).chunk(2, dim=1)[0],)


class VaeDecoder(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(vae.post_quant_conv or nn.Identity(), vae.decoder)

    def forward(self, tile: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(tile),)
