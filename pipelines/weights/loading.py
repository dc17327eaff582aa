"""Builds a network without weights, and fills it from a part's stored tensors."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from pipelines.catalog.errors import ModelError
from pipelines.catalog.parts import Part
from pipelines.catalog.stored import Stored
from pipelines.weights.names import stored_name


def build_empty(build: Callable[[], nn.Module]) -> nn.Module:
    """Only parameters go to the meta device: buffers are computed, and no file restores them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return build()


def _arrange(tensor: Tensor, parameter: str, stored: str) -> Tensor:
    """OpenCLIP fuses query, key and value, and multiplies by its projection from the right."""
    if "in_proj_" in stored and (fused := re.search(r"([qkv])_proj", parameter)):
        return tensor.tensor_split(3)["qkv".index(fused[1])]
    return tensor.t() if stored == "text_projection" else tensor


def fill(network: nn.Module, part: Part, read: Callable[[Stored], Tensor]) -> nn.Module:
    header, state, used = part.header, {}, set()
    for parameter, empty in network.named_parameters():
        name = stored_name(parameter, part)
        if name not in header and f"{name}.weight" in header:  # some savers' text_projection
            name += ".weight"
        stored = header[name]
        tensor = _arrange(read(stored), parameter, name)
        # Files disagree on whether a projection is a linear layer or a 1x1 convolution.
        if tensor.squeeze().shape != empty.squeeze().shape:
            raise ModelError(
                f"{stored.path}: tensor {stored.name!r} has shape {list(stored.shape)}, "
                f"where the network needs {list(empty.shape)}"
            )
        state[parameter] = tensor.reshape(empty.shape)
        used.add(name)
    header.refuse(header.tensors.keys() - used)
    network.load_state_dict(state, assign=True)
    return network
