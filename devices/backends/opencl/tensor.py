"""A tensor whose values are in an OpenCL buffer.

It says that it is on the CPU, so the tables that a network builds for itself stay on the host, and
are uploaded when they meet it. That also leaves torch's one slot for a further device free.
"""

from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from devices.backends import fallbacks
from devices.backends.opencl.session import Session

Operator = Callable[..., Any]
OPERATORS: dict[str, Operator] = {}  # by ATen's name. One may return NotImplemented.


def operator(*names: str) -> Callable[[Operator], Operator]:
    """Register a function as the ATen operators with these names."""

    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


class ClTensor(Tensor):
    """A buffer, and a meta tensor that describes a view of it."""

    session: Session
    buffer: Any
    meta: Tensor  # its shape and strides, on which torch itself works views out

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, session: Session, meta: Tensor, buffer: Any = None) -> "ClTensor":
        self: ClTensor = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype
        )
        self.session = session
        self.meta = meta
        self.buffer = buffer or session.allocate(meta.numel(), meta.itemsize)
        return self

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"ClTensor({list(self.shape)}, {self.dtype})"

    def sibling(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "ClTensor":
        """Return an uninitialized, contiguous tensor on the same device."""
        return ClTensor(self.session, torch.empty(shape, dtype=dtype or self.dtype, device="meta"))

    def viewed(self, meta: Tensor) -> "ClTensor":
        """Return the view of the same buffer that `meta` describes."""
        if self.is_inference() == torch.is_inference_mode_enabled():
            return ClTensor(self.session, meta, self.buffer)
        with torch.inference_mode(self.is_inference()):  # torch requires it of a view
            return ClTensor(self.session, meta, self.buffer)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (ours := OPERATORS.get(func.__name__.partition(".")[0])) and "out" not in kwargs:
            result = ours(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view or func is torch.ops.aten._unsafe_view.default:
            views = func(args[0].meta, *args[1:], **kwargs)
            if isinstance(views, Tensor):
                return args[0].viewed(views)
            return [args[0].viewed(view) for view in views]
        return _fall_back_to_host(func, args, kwargs)


def upload(tensor: Tensor, session: Session) -> ClTensor:
    """Copy a host tensor to the device, fp64 as fp32. One that is there is returned as it is."""
    if isinstance(tensor, ClTensor):
        if tensor.session is not session:
            raise RuntimeError("tensors on two OpenCL devices met")
        return tensor
    dense = tensor.detach().to(torch.float32 if tensor.dtype == torch.float64 else tensor.dtype)
    placed = ClTensor(session, torch.empty(dense.shape, dtype=dense.dtype, device="meta"))
    if dense.numel():
        flat = dense.contiguous().view(-1).as_strided([dense.numel()], [1])
        cl.enqueue_copy(session.queue, placed.buffer, flat.view(torch.uint8).numpy())
    return placed


def download(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host. One that is there is returned as it is."""
    if not isinstance(tensor, ClTensor):
        return tensor
    dense: Any = tensor.contiguous()
    copy = torch.empty(dense.numel(), dtype=dense.dtype)
    if dense.numel():
        start = dense.storage_offset() * dense.itemsize
        content = copy.view(torch.uint8).numpy()
        cl.enqueue_copy(tensor.session.queue, content, dense.buffer, src_offset=start)
    return copy.view(dense.shape)


def session_of(*values: Any) -> Session:
    """Return the session of the first value that is on a device."""
    return next(each.session for each in values if isinstance(each, ClTensor))


def _fall_back_to_host(func: Any, args: Any, kwargs: Any) -> Any:
    if torch.Tag.inplace_view in func.tags:
        raise NotImplementedError(f"{func} on OpenCL")
    fallbacks.count("opencl", str(func))
    session = session_of(*tree_leaves((args, kwargs)))
    host_args, host_kwargs = tree_map_only(ClTensor, download, (args, kwargs))
    result = func(*host_args, **host_kwargs)
    if func._schema.is_mutable:
        changed = kwargs.get("out", args[0])
        return changed.copy_(result) if isinstance(changed, ClTensor) else changed
    return tree_map(lambda x: upload(x, session) if isinstance(x, Tensor) else x, result)
