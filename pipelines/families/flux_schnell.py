"""FLUX.1 schnell is dev without the guidance input."""

from pipelines.families.flux import DENOISER, condition, size_inputs

__all__ = ["DENOISER", "condition", "size_inputs"]
