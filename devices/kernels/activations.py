"""Gated activations as single functions, so that a device can have one kernel for each."""

from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary


def geglu(x: Tensor) -> Tensor:
    """The first half of each row, times the GELU of the second."""
    if has_torch_function_unary(x):
        handled: Tensor = handle_torch_function(geglu, (x,), x)
        return handled
    values, gates = x.chunk(2, dim=-1)
    return values * functional.gelu(gates)


def group_norm_silu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if has_torch_function_unary(x):
        handled: Tensor = handle_torch_function(group_norm_silu, (x,), x, groups, weight, bias, eps)
        return handled
    return functional.silu(functional.group_norm(x, groups, weight, bias, eps))
