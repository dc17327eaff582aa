"""stable-diffusion.cpp's flags for placement and kernels, as our own."""

import argparse
import re
from typing import Any

from server.errors import StartupError

# By flag: the setting, and what it adds to it.
_SHORTHANDS = {
    "--fa": ("flash_attention", "on"),
    "--diffusion-fa": ("flash_attention", "diffusion=on"),
    "--diffusion-conv-direct": ("conv_direct", "diffusion=on"),
    "--vae-conv-direct": ("conv_direct", "vae=on"),
    "--clip-on-cpu": ("place", "te=cpu"),
    "--vae-on-cpu": ("place", "vae=cpu"),
    "--control-net-cpu": ("place", "controlnet=cpu"),
    "--offload-to-cpu": ("weights", "ram"),
}
_MODULES = {
    "diffusion": "model unet dit",
    "te": "clip text textencoder textencoders conditioner cond llm t5 t5xxl",
    "clip_vision": "clipvision vision photomaker photomakerid pmid photo",
    "vae": "firststage autoencoder tae",
    "controlnet": "control",
    "upscaler": "esrgan hires",
}
_OURS = {theirs: ours for ours, others in _MODULES.items() for theirs in (ours, *others.split())}
_EVERY, _AUTOMATIC = ("", "all", "default", "*"), ("", "auto", "default", "gpu")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("stable-diffusion.cpp's flags")
    for flag, (setting, value) in _SHORTHANDS.items():
        meaning = f"the same as --{setting.replace('_', '-')} {value}"
        group.add_argument(
            flag,
            dest=setting,
            action="append_const",
            const=value,
            default=argparse.SUPPRESS,
            help=meaning,
        )
    group.add_argument("--backend", default="", help="such as cuda0, or all=cpu,diffusion=vulkan0")
    group.add_argument("--list-devices", action="store_true", help="list them, and exit")


def apply_backend(flags: dict[str, Any]) -> None:
    """Turns `--backend` into `--device` and `--place`."""
    open_modules = []
    for entry in filter(str.strip, flags.pop("backend").split(",")):
        module, _, device = (piece.strip().lower() for piece in entry.rpartition("="))
        if module not in _EVERY and (module := re.sub("[-_]", "", module)) not in _OURS:
            raise StartupError(f"--backend: no module {module!r}; there are {', '.join(_MODULES)}")
        if device in _AUTOMATIC:
            open_modules += [module] * (module not in _EVERY)
        elif module in _EVERY:
            flags["device"] = [device]
        else:
            flags.setdefault("place", []).append(f"{_OURS[module]}={device.replace('&', '+')}")
    if open_modules and "device" in flags:
        raise StartupError(f"--backend: beside another device, name the one for {open_modules[0]}")
