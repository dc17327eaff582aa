"""Builds a network without weights, and fills it from a part's stored tensors."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from devices.layers.modules import supports_quantized
from devices.quant.tensor import QuantizedTensor, WeightData, to_dense
from pipelines.errors import ModelError
from pipelines.formats.index import TensorInfo
from pipelines.formats.key_map import TensorSource
from pipelines.specs.model import ComponentSpec
from pipelines.weights.key_maps import tensor_source

_BUILDING = ContextVar("building", default=False)


@register_module_parameter_registration_hook
def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """The hook is the whole process's, and other threads may be filling networks meanwhile."""
    if not _BUILDING.get():
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)


def build_empty(build: Callable[[], nn.Module]) -> nn.Module:
    """Only parameters go to the meta device: buffers are computed, and no file restores them."""
    before = _BUILDING.set(True)
    try:
        return build()
    finally:
        _BUILDING.reset(before)


def _fits(stored: Sequence[int], needed: Sequence[int]) -> bool:
    """Files disagree on sides of 1, and ggml folds five dimensions into four."""
    folded = [needed[0] * needed[1], *needed[2:]] if len(needed) == 5 else needed
    found, *allowed = ([side for side in shape if side != 1] for shape in (stored, needed, folded))
    return found in allowed


def _stored_shape(origin: TensorSource, parameter: Sequence[int]) -> list[int]:
    start, stop, runs = origin.rows
    shape = [parameter[0] * runs // (stop - start), *parameter[1:]]
    return shape[::-1] if origin.transposed else shape


def arrange(values: WeightData, origin: TensorSource) -> WeightData:
    """A parameter, out of the tensor that holds it. Quantised rows stay so wherever they can."""
    start, stop, runs = origin.rows
    run = values.shape[0] // (2 if origin.swapped else runs)
    if origin.transposed:
        return to_dense(values).t()
    if isinstance(values, QuantizedTensor) and run % values.row_step:
        values = to_dense(values)
    if origin.swapped:
        return values.rolled(run) if isinstance(values, QuantizedTensor) else values.roll(run, 0)
    return values[start * run : stop * run]


def _assign(network: nn.Module, name: str, values: WeightData) -> None:
    path, _, attribute = name.rpartition(".")
    module = network.get_submodule(path)
    if not isinstance(getattr(module, attribute), nn.Parameter):
        setattr(module, attribute, values if isinstance(values, Tensor) else values.to(torch.half))
    elif (
        isinstance(values, QuantizedTensor)
        and attribute == "weight"
        and supports_quantized(module, values)
    ):
        delattr(module, attribute)
        setattr(module, attribute, values)
    else:
        setattr(module, attribute, nn.Parameter(to_dense(values), requires_grad=False))


def load_weights(
    network: nn.Module, part: ComponentSpec, read: Callable[[TensorInfo], WeightData]
) -> nn.Module:
    header, used = part.header, set()
    for name, empty in network.state_dict().items():
        origin = tensor_source(name, part)
        stored, needed = header[origin.name], _stored_shape(origin, empty.shape)
        if not _fits(stored.shape, needed):
            raise ModelError(
                f"{stored.path}: tensor {stored.name!r} has shape {list(stored.shape)}, "
                f"where the network needs {needed}"
            )
        _assign(network, name, arrange(read(stored).reshape(needed), origin))
        used.add(origin.name)
    header.refuse(header.tensors.keys() - used)
    return network
