"""SD 1.x: one CLIP encoder's states, after its final norm."""

from pipelines.families.plain import condition, size_inputs
from pipelines.models.denoisers import UNet

__all__ = ["DENOISER", "condition", "size_inputs"]

DENOISER = UNet
