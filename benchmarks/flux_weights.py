"""Full-size FLUX.1 with random weights of any of three kinds, and its encoders and VAE."""

import math
import re
import string
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import transformers
from diffusers import AutoencoderKL
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import nn

from benchmarks import weights
from devices import host
from pipelines.families.flux.transformer import Flux
from pipelines.families.registry import FAMILIES
from pipelines.models.text_encoders import build_encoder
from pipelines.specs.model import Config
from pipelines.weights.state_dict import build_empty

_CLIP, _T5 = FAMILIES["flux_schnell"].encoders
_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_VAE = weights.vae(
    [128, 256, 512, 512],
    2,
    shift_factor=0.1159,
    latent_channels=16,
    use_quant_conv=False,
    use_post_quant_conv=False,
)
_UNQUANTISED = re.compile(r"(img|txt|time|vector|guidance)_in\.|final_layer\.|attn_rel_b")
_BLOCKS = {"Q4_0": (18, 4.6), "Q8_0": (34, 74)}  # bytes, and the spread of random levels


def _values(name: str, shape: tuple[int, ...], kind: str) -> NDArray[np.generic]:
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if len(shape) == 1:
        noise = rng.standard_normal(shape, np.float32)
        return 0.02 * noise if name.endswith("bias") else 1 + 0.05 * noise
    # T5 does not scale its attention, and FLUX's gates add up over 57 blocks.
    gain = 1 / 8 if "attn_q" in name else 1 / 2 if ".lin." in name else 1
    spread = gain / math.sqrt(shape[1])
    if kind == "F16" or _UNQUANTISED.search(name):
        return (spread * rng.standard_normal(shape, np.float32)).astype(np.float16)
    size, levels = _BLOCKS[kind]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // 32, size), np.uint8)
    signs = blocks[..., :1] % 2 * np.float16(2) - 1  # they cancel the levels' mean of -0.5
    blocks[..., :2] = (signs * np.float16(spread / levels)).view(np.uint8)
    return blocks.reshape(shape[0], -1)


def _write_gguf(
    build: Callable[[], nn.Module], key_map: str, architecture: str, kind: str, path: Path
) -> None:
    named = weights.renamed(build_empty(build), {}, key_map)
    with ThreadPoolExecutor(host.thread_quota()) as threads:
        pending = {
            name: threads.submit(_values, name, tuple(tensor.shape), kind)
            for name, tensor in named.items()
        }
    writer = gguf.GGUFWriter(path, architecture)
    for name, future in pending.items():
        values = future.result()
        writer.add_tensor(
            name,
            values,
            raw_dtype=gguf.GGMLQuantizationType[kind] if values.dtype == np.uint8 else None,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_dense(build: Callable[[], nn.Module], config: Config, key_map: str, path: Path) -> None:
    tensors = weights.renamed(weights.randomise(build_empty(build), key_map), config, key_map)
    prefix = "text_model." if key_map == "clip" else ""
    save_file({prefix + name: tensor for name, tensor in tensors.items()}, path)


def builders(*, dev: bool) -> dict[str, Callable[[], nn.Module]]:
    """By the networks' names in a diffusers folder."""
    return {
        "transformer": partial(Flux.build, {"guidance_embeds": dev}),
        "text_encoder_2": partial(
            build_encoder, _T5, _T5_XXL | {"feed_forward_proj": "gated-gelu"}
        ),
        "text_encoder": partial(build_encoder, _CLIP, weights.clip(768, 12, "quick_gelu")),
        "vae": partial(AutoencoderKL.from_config, _VAE),
    }


def write_tokenizer(folder: Path) -> Path:
    """One of T5's kind that spells words out. Every prompt is padded to one length anyway."""
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.printable[:94])]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    tokenizer.backend_tokenizer.save(str(path := folder / "letters.json"))
    return path


def files(folder: Path, kind: str) -> dict[str, Path]:
    """By the flag that takes each. F16 is dev; the others are schnell, with T5 in Q4_0."""
    flux, t5, clip, vae = builders(dev=kind == "F16").values()
    t5_kind = "F16" if kind == "F16" else "Q4_0"
    writers = {
        "diffusion-model": partial(_write_gguf, flux, "flux", "flux", kind),
        "t5xxl": partial(_write_gguf, t5, "llama_cpp_t5", "t5encoder", t5_kind),
        "clip_l": partial(_write_dense, clip, {}, "clip"),
        "vae": partial(_write_dense, vae, _VAE, "ldm_vae"),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = {}
    for flag, write in writers.items():
        suffix = f"{write.args[-1]}.gguf" if write.func is _write_gguf else "safetensors"
        paths[flag] = path = folder / f"random-flux-{flag}.{suffix}"
        if not path.exists():
            write(path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
    return paths
