"""Full-size FLUX.1 schnell and T5-XXL with random Q4_0 weights, and their CLIP and VAE."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from diffusers import AutoencoderKL
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import nn

from benchmarks import weights
from pipelines.catalog.families import FAMILIES
from pipelines.catalog.parts import Config, Naming
from pipelines.families.flux import Flux
from pipelines.networks.encoders import build_encoder
from pipelines.weights.loading import build_empty

_CLIP, _T5 = FAMILIES["flux_schnell"].encoders
_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_VAE = weights.vae(
    [128, 256, 512, 512], 2, latent_channels=16, use_quant_conv=False, use_post_quant_conv=False
)
_UNQUANTISED = re.compile(r"(img|txt|time|vector)_in\.|final_layer\.|attn_rel_b")
_Q4_0 = gguf.GGMLQuantizationType.Q4_0


def _values(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.generic]:
    if len(shape) == 1:
        noise = rng.standard_normal(shape, np.float32)
        return 0.02 * noise if name.endswith("bias") else 1 + 0.05 * noise
    # T5 does not scale its attention, and FLUX's gates add up over 57 blocks.
    gain = 1 / 8 if "attn_q" in name else 1 / 2 if ".lin." in name else 1
    spread = gain / math.sqrt(shape[1])
    if _UNQUANTISED.search(name):
        return (spread * rng.standard_normal(shape, np.float32)).astype(np.float16)
    blocks = rng.integers(0, 256, (shape[0], shape[1] // 32, 18), np.uint8)
    signs = blocks[..., :1] % 2 * np.float16(2) - 1  # they cancel the levels' mean of -0.5
    blocks[..., :2] = (signs * np.float16(spread / 4.6)).view(np.uint8)
    return blocks.reshape(shape[0], -1)


def _write_gguf(build: Callable[[], nn.Module], naming: Naming, kind: str, path: Path) -> None:
    named = weights.renamed(build_empty(build), {}, naming)
    writer, rng = gguf.GGUFWriter(path, kind), np.random.default_rng(0)
    for name, tensor in named.items():
        values = _values(name, tuple(tensor.shape), rng)
        writer.add_tensor(name, values, raw_dtype=_Q4_0 if values.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_dense(
    build: Callable[[], nn.Module], config: Config, naming: Naming, path: Path
) -> None:
    tensors = weights.renamed(weights.randomise(build_empty(build), naming), config, naming)
    prefix = "text_model." if naming == "clip" else ""
    save_file({prefix + name: tensor for name, tensor in tensors.items()}, path)


def files(folder: Path) -> dict[str, Path]:
    """By the flag that takes each, in both programs."""
    t5 = partial(build_encoder, _T5, _T5_XXL | {"feed_forward_proj": "gated-gelu"})
    clip = partial(build_encoder, _CLIP, weights.clip(768, 12, "quick_gelu"))
    vae = partial(AutoencoderKL.from_config, _VAE)
    writers = {
        "diffusion-model": partial(_write_gguf, partial(Flux.build, {}), "flux", "flux"),
        "t5xxl": partial(_write_gguf, t5, "llama_cpp_t5", "t5encoder"),
        "clip_l": partial(_write_dense, clip, {}, "clip"),
        "vae": partial(_write_dense, vae, _VAE, "ldm_vae"),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = {}
    for flag, write in writers.items():
        suffix = "gguf" if write.func is _write_gguf else "safetensors"
        paths[flag] = path = folder / f"random-flux-{flag}.{suffix}"
        if not path.exists():
            write(path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
    return paths
