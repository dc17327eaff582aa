"""ggml's block formats, which GGUF files hold. A block contains its own scales."""

from __future__ import annotations

from typing import TYPE_CHECKING

import gguf

from devices.quant.method import QuantMethod

if TYPE_CHECKING:
    from torch import Tensor

    from devices.quant.method import AuxTensors

# Each type, and for those with blocks of 256 values, one with blocks of 32 that is no coarser.
_FALLBACKS = {
    "Q8_0": None,
    "Q5_1": None,
    "Q5_0": None,
    "Q4_1": None,
    "Q4_0": None,
    "Q6_K": "Q8_0",
    "Q5_K": "Q5_1",
    "Q4_K": "Q5_0",
    "Q3_K": "Q4_0",
    "Q2_K": "Q4_0",
    "IQ4_NL": None,
    "IQ4_XS": "IQ4_NL",
}
_READ_ONLY = (
    "TQ1_0", "TQ2_0", "MXFP4", "NVFP4", "IQ1_S", "IQ1_M",
    "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S",
)  # fmt: skip


class GgmlMethod(QuantMethod):
    """One of ggml's types. The file names it, so there is nothing to detect."""

    file_suffix: str | None = ".gguf"

    def __init__(self, name: str, fallback: str | None) -> None:
        self.name = name
        self.fallback = fallback
        self.block_size, self.block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]

    def dequantize(self, blocks: Tensor, aux: AuxTensors) -> Tensor:
        from devices.quant.ggml_decoders import DECODERS

        return DECODERS[self.name](blocks)

    def quantize(self, values: Tensor) -> Tensor:
        from devices.quant.ggml_quantizers import quantize

        return quantize(values, self.name)


class CodebookMethod(GgmlMethod):
    """One of ggml's types that can be read, but not written."""

    file_suffix = None

    def dequantize(self, blocks: Tensor, aux: AuxTensors) -> Tensor:
        from devices.quant.ggml_codebooks import DECODERS

        return DECODERS[self.name](blocks)


METHODS = {name: GgmlMethod(name, fallback) for name, fallback in _FALLBACKS.items()}
READ_ONLY_METHODS = {name: CodebookMethod(name, None) for name in _READ_ONLY}
