"""Toy's networks. They are simple enough that the right result can be worked out by hand."""

import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from pipelines.engine.calls import InputSpec
from pipelines.families.base import FamilyModel
from pipelines.media.images import to_tensor
from pipelines.models.denoisers import Denoiser
from pipelines.models.vaes import VaeModel


class ToyDenoiser(Denoiser):
    """Flows straight to the prompt's color. A video fades there from its image."""

    STACKS = ()
    INPUTS = InputSpec(cost=("latent",))

    @classmethod
    def build(cls, config):
        return nn.ModuleDict({"to_color": nn.Linear(config["text_width"], 3, bias=False)})

    def forward(self, latent, timestep, context, first_frame=None):
        target = self.network.to_color(context.mean(dim=1))[:, :, None, None]
        if first_frame is not None:
            fade = torch.linspace(0, 1, latent.shape[2])[:, None, None]
            target = torch.lerp(first_frame[:, :, None], target[:, :, None], fade)
        sigma = (timestep / 1000).view(-1, *[1] * (latent.ndim - 1))
        return ((latent - target) / sigma,)


class ToyVae(nn.Module):
    """Averages each square of 16 pixels a side, and makes four frames of each but the first."""

    def __init__(self, gain=None, decodes=False):
        super().__init__()
        self.toy_gain = nn.Parameter(torch.empty(1)) if gain is None else gain
        self.decodes = decodes

    def forward(self, tile):
        if not self.decodes:
            return (functional.avg_pool2d(tile, 16) * self.toy_gain,)
        pixels = tile.repeat_interleave(16, -1).repeat_interleave(16, -2) / self.toy_gain
        if tile.ndim == 5:
            pixels = pixels.repeat_interleave(4, 2)[:, :, 3:]
        return (pixels,)


def split_vae(vae):
    return vae, ToyVae(vae.toy_gain, decodes=True)


def image_inputs(model, task, encode):
    if task.frames is None:
        return {}, {}
    latent = yield from encode(2 * to_tensor(Image.fromarray(task.image)) - 1)
    inputs = {"first_frame": model.family.latent_format.normalize(latent)}
    return inputs, inputs


MODEL = FamilyModel(
    denoiser=ToyDenoiser,
    vae=VaeModel(build=lambda config: ToyVae(), split=split_vae),
    image_inputs=image_inputs,
)
