"""Release 1's tables of quantized types, which the registry of methods replaced."""

from functools import partial

from gguf import GGML_QUANT_SIZES

from devices.quant.methods import QUANT_METHODS, fp8, ggml

FP8 = tuple(fp8.METHODS)
QUANTIZED = tuple(ggml.METHODS)
BLOCKS = {kind.name: size for kind, size in GGML_QUANT_SIZES.items()} | dict.fromkeys(FP8, (1, 1))
DECODERS = {name: partial(QUANT_METHODS[name].dequantize, aux={}) for name in FP8 + QUANTIZED}
