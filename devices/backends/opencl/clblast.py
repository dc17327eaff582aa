"""CLBlast's matrix product, which its authors have tuned for many cards."""

import ctypes
from ctypes import byref, c_float, c_size_t, c_void_p
from ctypes.util import find_library
from typing import Any

import torch

from devices.backends.opencl.session import Session
from devices.backends.opencl.tensor import ClTensor

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112
_NO_MEMORY = (-4, -6)  # on the device, and on the host


def _place(x: ClTensor, leading: int) -> tuple[c_void_p, c_size_t, c_size_t]:
    return c_void_p(x.buffer.int_ptr), c_size_t(int(x.storage_offset())), c_size_t(leading)


class ClBlast:
    """For fp32 only: its fp16 product also sums in fp16."""

    def __init__(self, session: Session) -> None:
        if not (name := find_library("clblast")):
            raise OSError("CLBlast is not installed")
        self._gemm = ctypes.CDLL(name).CLBlastSgemm
        self._queue = c_void_p(session.queue.int_ptr)

    def multiply(self, a: ClTensor, b: ClTensor, addend: Any, out: ClTensor, alpha: float) -> bool:
        """Say whether the operands suited it."""
        upright = b.ndim == 2 and b.is_contiguous()
        dense = b.ndim == 2 and (upright or b.meta.T.is_contiguous())
        fp32 = {a.dtype, b.dtype, out.dtype} == {torch.float32}
        if not (dense and fp32 and a.is_contiguous() and out.is_contiguous() and a.numel()):
            return False
        if addend is not out:  # it multiplies what is there by beta, and zero times NaN is NaN
            out.zero_() if addend is None else out.copy_(addend)
        k, n = b.shape
        status = self._gemm(
            *(_ROW_MAJOR, _AS_IT_IS, _AS_IT_IS if upright else _TRANSPOSED),
            *map(c_size_t, (a.numel() // k, n, k)),
            *(c_float(alpha), *_place(a, k), *_place(b, n if upright else k)),
            *(c_float(1), *_place(out, n), byref(self._queue), None),
        )
        if status in _NO_MEMORY:
            raise torch.OutOfMemoryError("CLBlast is out of memory")
        if status:
            raise RuntimeError(f"CLBlast failed with status {status}")
        return True
