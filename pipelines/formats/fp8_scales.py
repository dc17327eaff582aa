"""ComfyUI's scaled fp8, where a weight's scale is a tensor beside it."""

import re
from dataclasses import replace

from pipelines.errors import ModelError
from pipelines.formats.index import FLOATS, FP8, CheckpointIndex

_SCALE = re.compile(r"(.+)\.(?:scale_weight|weight_scale)")
# Inputs' scales serve kernels that multiply in fp8, and we widen the weight instead.
_NOTES = r"(.*\.)?(scaled_fp8|scale_input|input_scale|comfy_quant)$"
_OTHER_SCHEMES = {
    r"quant_state\.bitsandbytes": "bitsandbytes (NF4 or FP4)",
    r"\.qweight$": "SVDQuant, GPTQ or AWQ",
    r"\.weight_scale_2$": "NVFP4",
}


def _unsupported(header: CheckpointIndex, scheme: str) -> ModelError:
    return ModelError(
        f"{header.path}: its weights are in {scheme}, which is not supported; "
        "use the GGUF, fp8 or 16-bit file"
    )


def with_scales(header: CheckpointIndex) -> CheckpointIndex:
    """Each scale joins its weight, so that nothing can read the one without the other."""
    names = "\n".join(header.tensors)
    for mark, scheme in _OTHER_SCHEMES.items():
        if re.search(mark, names, re.MULTILINE):
            raise _unsupported(header, scheme)
    tensors = dict(header.without(_NOTES).tensors)
    for found in filter(None, map(_SCALE.fullmatch, header.tensors)):
        scale, weight = tensors.pop(found[0]), header[f"{found[1]}.weight"]
        if weight.dtype not in FP8 + FLOATS:
            raise _unsupported(header, "scaled int8")
        if scale.dtype not in FLOATS or (
            scale.values != 1 and scale.shape not in (weight.shape[:1], (*weight.shape[:1], 1))
        ):
            raise _unsupported(header, "fp8 with a scale per block")
        tensors[weight.name] = replace(weight, scale=scale)
    return replace(header, tensors=tensors)
