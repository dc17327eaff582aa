"""Fused activations. Each is one torch function, so that a device can override it with a kernel."""

from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary

from devices.kernels.group_norm import group_norm


def geglu(x: Tensor) -> Tensor:
    """Multiply the first half of each row by the GELU of its second half."""
    if has_torch_function_unary(x):
        overridden: Tensor = handle_torch_function(geglu, (x,), x)
        return overridden
    values, gates = x.chunk(2, dim=-1)
    return values * functional.gelu(gates)


def group_norm_silu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Apply group normalization and then SiLU."""
    if has_torch_function_unary(x):
        arguments = x, groups, weight, bias, eps
        overridden: Tensor = handle_torch_function(group_norm_silu, (x,), *arguments)
        return overridden
    return functional.silu(group_norm(x, groups, weight, bias, eps))
