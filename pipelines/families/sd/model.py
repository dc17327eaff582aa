"""SD 1.x and 2.x: a UNet that reads one CLIP encoder's states, after its final norm."""

from pipelines.families.base import FamilyModel
from pipelines.models.controlnets import UNetControlNet
from pipelines.models.denoisers import UNet

MODEL = FamilyModel(denoiser=UNet, controlnet=UNetControlNet)
