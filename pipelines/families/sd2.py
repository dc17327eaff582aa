"""SD 2.x is conditioned as SD 1.x is; only the encoder differs."""

from pipelines.families.sd1 import condition, size_inputs

__all__ = ["condition", "size_inputs"]
