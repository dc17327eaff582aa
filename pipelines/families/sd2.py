"""SD 2.x is conditioned as SD 1.x is; only the encoder differs."""

from pipelines.families.sd1 import DENOISER, condition, size_inputs

__all__ = ["DENOISER", "condition", "size_inputs"]
