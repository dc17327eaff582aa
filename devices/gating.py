"""A gated activation as one function, so that a device can have one kernel for it."""

from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary


def gated_gelu(x: Tensor) -> Tensor:
    """The first half of each row, times the GELU of the second."""
    if has_torch_function_unary(x):
        handled: Tensor = handle_torch_function(gated_gelu, (x,), x)
        return handled
    values, gates = x.chunk(2, dim=-1)
    return values * functional.gelu(gates)
