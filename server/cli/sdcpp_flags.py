"""Translates stable-diffusion.cpp's flags for placement and kernels to our settings."""

import argparse
import re
from typing import Any

from server.errors import StartupError

# By flag: the setting, and the value that the flag adds to it.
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
# By component: the other names that `--backend` takes for it.
_MODULE_NAMES = {
    "diffusion": "model unet dit",
    "te": "clip text textencoder textencoders conditioner cond llm t5 t5xxl",
    "clip_vision": "clipvision vision photomaker photomakerid pmid photo",
    "vae": "firststage autoencoder tae",
    "controlnet": "control",
    "upscaler": "esrgan hires",
}
_COMPONENT_BY_MODULE = {
    module: component
    for component, others in _MODULE_NAMES.items()
    for module in (component, *others.split())
}
_ALL_MODULES = ("", "all", "default", "*")
_AUTOMATIC_DEVICES = ("", "auto", "default", "gpu")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags, in a group of their own."""
    group = parser.add_argument_group("stable-diffusion.cpp's flags for devices")
    for flag, (setting, value) in _SHORTHANDS.items():
        group.add_argument(
            flag,
            dest=setting,
            action="append_const",
            const=value,
            default=argparse.SUPPRESS,
            help=f"the same as --{setting.replace('_', '-')} {value}",
        )
    group.add_argument("--backend", default="", help="such as cuda0, or all=cpu,diffusion=vulkan0")
    group.add_argument("--list-devices", action="store_true", help="list them, and exit")


def apply_backend(flags: dict[str, Any]) -> None:
    """Replace `--backend` in the parsed flags with `--device` and `--place`."""
    automatic_modules = []
    for entry in flags.pop("backend").lower().split(","):
        module, _, device = (piece.strip() for piece in entry.rpartition("="))
        if module in _ALL_MODULES:
            if device not in _AUTOMATIC_DEVICES:
                flags["device"] = [device]
            continue
        module = re.sub("[-_]", "", module)
        if module not in _COMPONENT_BY_MODULE:
            known = ", ".join(_MODULE_NAMES)
            raise StartupError(f"--backend: no module {module!r}; there are {known}")
        if device in _AUTOMATIC_DEVICES:
            automatic_modules.append(module)
        else:
            placement = f"{_COMPONENT_BY_MODULE[module]}={device.replace('&', '+')}"
            flags.setdefault("place", []).append(placement)
    if automatic_modules and "device" in flags:
        module = automatic_modules[0]
        raise StartupError(f"--backend: beside another device, name the one for {module}")
