"""Release 1 knew each key map by a name. Now a component holds the function itself."""

from pkgutil import resolve_name
from typing import Any, Literal

from pipelines.specs.component import KeyMap

_MODULES = {
    "specs.component": ("same",),
    "configs.unet_keys": ("ldm_unet", "ldm_controlnet"),
    "configs.vaes": ("ldm_vae", "old_vae"),
    "configs.causal_vae": ("causal_vae",),
    "configs.clip": ("clip", "open_clip"),
    "configs.clip_vision": ("clip_vision", "open_clip_vision"),
    "configs.t5": ("t5", "llama_cpp_t5"),
    "configs.qwen": ("llama_cpp_llm",),
    "configs.upscalers": ("esrgan", "old_esrgan"),
    "configs.aux_configs": ("taesd", "taesd_diffusers", "photomaker"),
    "families.flux.keys": ("flux", "flux_controlnet"),
    "families.sd3.keys": ("sd3",),
    "families.svd.keys": ("svd_unet", "svd_vae"),
    "families.pixart.spec": ("pixart",),
    "families.z_image.spec": ("z_image",),
}
_PATHS = {
    name.replace("causal_vae", "wan_vae"): f"pipelines.{module}:{name}_keys"
    for module, names in _MODULES.items()
    for name in names
}

Naming: Any = Literal[tuple(_PATHS)]


def key_map_named(name: str) -> KeyMap:
    """Return the function that had this name."""
    key_map: KeyMap = resolve_name(_PATHS[name])
    return key_map


def _naming(spec: Any) -> str:
    return str(spec.key_map.__name__).removesuffix("_keys").replace("causal_vae", "wan_vae")


naming = property(_naming)
