"""A back-end plug-in that computes on the CPU, and has the faults that files in a folder ask for.

`slow` delays each pass of the denoiser, `misshapen` spoils latents that are not square, and each
`out-of-memory-*` fails one pass of several rows. `passes` gets a line for each pass.
"""

import os
import time
from pathlib import Path

import torch
from torch import Tensor

from devices.backends import Backend
from devices.device import Device

FOLDER_VARIABLE = "FAULTS_FOLDER"
_LATENT = (4, 8)  # the channels and height of the demo model's, for an image 64 pixels high
_SLOW_SECONDS = 0.3


class Faulty(Backend):
    """One device, `faulty:0`."""

    name = "faulty"
    precision = "fp32"

    def devices(self) -> list[Device]:
        return [Device("faulty:0", "the CPU, with faults", 8 * 2**30, software=True)]

    def upload(self, tensor: Tensor, device: Device, dtype: torch.dtype) -> Tensor:
        if tensor.ndim == 4 and tensor.shape[1:3] == _LATENT:
            tensor = _with_faults(tensor, Path(os.environ[FOLDER_VARIABLE]))
        return tensor.to(dtype)


def _with_faults(latent: Tensor, folder: Path) -> Tensor:
    shortage = next(folder.glob("out-of-memory-*"), None) if len(latent) > 1 else None
    with (folder / "passes").open("a") as passes:
        print("failed" if shortage else "ran", len(latent), file=passes)
    if shortage:
        shortage.unlink()
        raise torch.OutOfMemoryError("another program has the memory")
    if (folder / "slow").exists():
        time.sleep(_SLOW_SECONDS)
    if (folder / "misshapen").exists() and latent.shape[2] != latent.shape[3]:
        return latent[:, 1:]
    return latent


def install(folder: Path) -> dict[str, str]:
    """Return the environment in which a server finds the plug-in, and its faults in `folder`."""
    record = folder / "faulty_backend-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: faulty-backend\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[latentd.backends]\nfaulty = {__name__}:Faulty\n")
    search_path = [str(folder), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        FOLDER_VARIABLE: str(folder),
    }
