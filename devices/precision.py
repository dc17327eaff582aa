"""Which number format a component computes in."""

from dataclasses import dataclass

import torch

from devices.device import PrecisionName

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Policy:
    usual: torch.dtype
    wide_range: torch.dtype  # for networks whose activations outgrow fp16

    def describe(self) -> dict[str, str]:
        return {name: str(dtype).removeprefix("torch.") for name, dtype in vars(self).items()}


def policy(name: PrecisionName, *, has_bf16: bool) -> Policy:
    if name == "fp16":
        return Policy(torch.float16, torch.bfloat16 if has_bf16 else torch.float32)
    return Policy(DTYPES[name], DTYPES[name])
