"""Small random models of every family, saved in the real formats."""

import json
from dataclasses import replace
from functools import cache

from safetensors.torch import save_file

from benchmarks import reference, weights
from benchmarks.weights import ModelConfigs, clip, open_clip_heads, size_embedding, unet, vae
from pipelines.checkpoints.identify import identify
from pipelines.models import esrgan
from tests.support.generation import load

_VAE, _XL_VAE = vae([32] * 4, 1), vae([32] * 4, 1, scaling_factor=0.13025)
_CLIP, _OPEN_CLIP = clip(64, 3, "quick_gelu"), clip(128, 3, "gelu")
_SMALL = {"layers_per_block": 1}

CONFIGS = {
    "sd1": ModelConfigs(
        "sd1", unet([32, 64, 64], [True, True, False], 64, **_SMALL), _VAE, (_CLIP,)
    ),
    "sd2": ModelConfigs(
        "sd2",
        unet([64, 128], [True, False], 64, **_SMALL, **open_clip_heads([64, 128])),
        _VAE,
        (clip(64, 23, "gelu"),),
    ),
    "sdxl": ModelConfigs(
        "sdxl",
        unet([64, 128], [False, True], 192, **_SMALL, transformer_layers_per_block=[1, 2])
        | open_clip_heads([64, 128])
        | size_embedding(128 + 6 * 256),
        _XL_VAE,
        (_CLIP, _OPEN_CLIP),
    ),
    "sdxl_refiner": ModelConfigs(
        "sdxl_refiner",
        unet([64, 64, 128], [False, True, False], 128, **_SMALL, transformer_layers_per_block=2)
        | open_clip_heads([64, 64, 128])
        | size_embedding(128 + 5 * 256),
        _XL_VAE,
        (_OPEN_CLIP,),
    ),
}
for _name in ("sd1", "sd2", "sdxl"):
    _base = CONFIGS[_name]
    CONFIGS[f"{_name}_inpaint"] = replace(_base, unet=_base.unet | {"in_channels": 9})
CONFIGS["sd1_lcm"] = replace(CONFIGS["sd1"], unet=CONFIGS["sd1"].unet | {"time_cond_proj_dim": 32})


@cache
def networks(name):
    return weights.build(CONFIGS[name])


def tensors(name):
    return weights.single_file(CONFIGS[name], networks(name))


class Zoo:
    """Writes and loads each model once, when it is first asked for."""

    def __init__(self, folder):
        self.root = folder
        self.pipeline = cache(self._pipeline)

    def file(self, name):
        path = self.root / f"{name}.safetensors"
        if not path.exists():
            save_file(tensors(name), path)
        return path

    def folder(self, name):
        path = self.root / name
        if not path.exists():
            for component, network in networks(name).items():
                network.save_pretrained(path / component)
            (path / "scheduler").mkdir()
            (path / "scheduler/scheduler_config.json").write_text(json.dumps(reference.BETAS))
        return path

    def upscaler(self):
        path = self.root / "Double.safetensors"
        if not path.exists():
            network = weights.randomize(esrgan.Compact(16, 2, 2), "upscaler")
            network.body[-1].weight.data *= 0.2
            save_file(network.state_dict(), path)
        return path

    def _pipeline(self, name, kind="file", prediction="epsilon"):
        return load(replace(identify(getattr(self, kind)(name)), prediction=prediction))
