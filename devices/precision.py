"""Which number format a component computes in."""

from dataclasses import dataclass

import torch

from devices.device import PrecisionName

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def dtype_name(dtype: torch.dtype) -> str:
    """Return a name such as `float16`."""
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class PrecisionPolicy:
    """The dtypes in which a device computes."""

    usual: torch.dtype
    wide_range: torch.dtype  # for networks whose activations outgrow fp16

    def describe(self) -> dict[str, str]:
        """Return the dtypes under the keys that `/devices` shows."""
        return {"usual": dtype_name(self.usual), "wide_range": dtype_name(self.wide_range)}


def policy(name: PrecisionName, *, has_bf16: bool) -> PrecisionPolicy:
    """Return the dtypes for a precision other than `auto`."""
    if name == "fp16":
        return PrecisionPolicy(torch.float16, torch.bfloat16 if has_bf16 else torch.float32)
    return PrecisionPolicy(DTYPES[name], DTYPES[name])
