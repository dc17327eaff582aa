"""The registry of quantized formats. The first that detects a layer takes it."""

from devices.quant.method import QuantMethod
from devices.quant.methods import fp8, ggml

QUANT_METHODS: dict[str, QuantMethod] = {
    **fp8.METHODS,
    **ggml.METHODS,
    **ggml.READ_ONLY_METHODS,
}
