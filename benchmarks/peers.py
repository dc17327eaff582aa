"""The programs that are compared. Each draws in processes of its own, with the same threads."""

import io
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch
from PIL import Image

from benchmarks import reference, weights

SD_CPP_BEST_FLAGS = ("--fa", "--vae-conv-direct", "--diffusion-conv-direct")


@dataclass(frozen=True)
class Order:
    """Its fields are those of /txt2img."""

    prompt: str = "a lighthouse on a cliff at dusk"
    negative_prompt: str = "blurry"
    width: int = 512
    height: int = 512
    steps: int = 20
    cfg_scale: float = 7
    sampler: str = "euler"
    scheduler: str = "karras"
    eta: float | None = None
    seed: int = 1
    rng: str = "cpu"


Draw = Callable[[Order], tuple[Image.Image, float]]  # the picture, and its seconds without loading


@contextmanager
def latentd_url(threads: int, *flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "server", "serve", "--port=0", "--log-level=warning"]
    command += [f"--threads={threads}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url = re.search(r"http://\S+", server.stdout.readline())
            if url is None:
                raise RuntimeError("latentd did not start")
            yield url[0]
        finally:
            server.terminate()


@contextmanager
def latentd(threads: int, *flags: str) -> Iterator[Draw]:
    with latentd_url(threads, *flags) as url:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def draw(order: Order) -> tuple[Image.Image, float]:
            body, started = json.dumps(asdict(order)).encode(), time.perf_counter()
            request = urllib.request.Request(f"{url}/txt2img", body, {"Accept": "image/png"})
            with opener.open(request) as reply:
                data = reply.read()
            return Image.open(io.BytesIO(data)), time.perf_counter() - started

        yield draw


@cache
def _eager_pipeline(family: str, device: str) -> Any:
    built = weights.build(
        weights.FULL_SIZE[family], torch.float32 if device == "cpu" else torch.float16
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        **reference.BETAS, use_karras_sigmas=True, steps_offset=1
    )
    return reference.pipeline(family, built, scheduler).to(device)


def _draw_eagerly(family: str, device: str, order: Order) -> tuple[Image.Image, float]:
    if (order.sampler, order.scheduler, order.rng) != ("euler", "karras", "cpu"):
        raise ValueError("the diffusers peer draws with Euler, Karras and CPU noise only")
    pipeline, started = _eager_pipeline(family, device), time.perf_counter()
    generator = torch.Generator().manual_seed(order.seed)
    noise = torch.randn(1, 4, order.height // 8, order.width // 8, generator=generator)
    [picture] = pipeline(
        order.prompt,
        negative_prompt=order.negative_prompt,
        width=order.width,
        height=order.height,
        num_inference_steps=order.steps,
        guidance_scale=order.cfg_scale,
        latents=noise.to(pipeline.unet.dtype),
    ).images
    return picture, time.perf_counter() - started


@contextmanager
def diffusers_eager(family: str, threads: int, device: str) -> Iterator[Draw]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, torch.set_num_threads, (threads,)) as process:
        yield lambda order: process.submit(_draw_eagerly, family, device, order).result()


def sd_cpp(program: Path, threads: int, *flags: str) -> Draw:
    def draw(order: Order) -> tuple[Image.Image, float]:
        options = {
            "threads": threads,
            "prompt": order.prompt,
            "negative-prompt": order.negative_prompt,
            "width": order.width,
            "height": order.height,
            "steps": order.steps,
            "cfg-scale": order.cfg_scale,
            "sampling-method": order.sampler.replace("ddim", "ddim_trailing"),
            "scheduler": order.scheduler,
            "eta": order.eta,
            "seed": order.seed,
            "rng": order.rng,
        }
        given = [str(word) for k, v in options.items() if v is not None for word in (f"--{k}", v)]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "out.png"
            command = [str(program), *given, *flags, "--output", str(output)]
            log = subprocess.run(command, capture_output=True, errors="replace", check=True).stdout
            [seconds] = re.findall(r"generate_image completed in ([0-9.]+)s", log)
            return Image.open(io.BytesIO(output.read_bytes())), float(seconds)

    return draw
