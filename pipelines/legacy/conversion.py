"""Release 1's `encode`, which also took the ggml types that latentd cannot read."""

from torch import Tensor

from devices.quant.methods import QUANT_METHODS, fp8, ggml
from pipelines.convert import writer
from pipelines.formats.index import FLOATS


def encode(values: Tensor, kind: str) -> Tensor:
    """Return the bytes of fp32 values in another type. Those of fp8 are flat."""
    if kind in FLOATS or kind in QUANT_METHODS:
        encoded = writer.encode(values, kind)
        return encoded.flatten() if kind in fp8.METHODS else encoded
    method = ggml.GgmlMethod(kind, fallback=None)
    return method.quantize(values.reshape(-1, method.block_size))
