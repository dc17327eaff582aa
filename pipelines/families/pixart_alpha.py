"""PixArt-alpha differs from Sigma in its VAE."""

from pipelines.families.pixart import DENOISER, condition, size_inputs

__all__ = ["DENOISER", "condition", "size_inputs"]
