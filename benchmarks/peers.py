"""The programs that are compared. Each draws in processes of its own, with the same threads.

Free of torch, whose pages the benchmark would otherwise share with them.
"""

import base64
import importlib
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
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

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
    preset: str = "exact"


class Drawn(NamedTuple):
    picture: Image.Image
    seconds: float  # without loading
    step_seconds: float


Draw = Callable[[Order], Drawn]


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

        def draw(order: Order) -> Drawn:
            body, started = json.dumps(asdict(order)).encode(), time.perf_counter()
            with opener.open(f"{url}/txt2img", body) as response:
                reply = json.load(response)
            seconds, data = time.perf_counter() - started, reply["images"][0]["data"]
            picture = Image.open(io.BytesIO(base64.b64decode(data)))
            return Drawn(picture, seconds, reply["timings"]["diffusion"] / order.steps)

        yield draw


def _call(name: str, *arguments: Any) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


@contextmanager
def apart() -> Iterator[Callable[..., Any]]:
    """Calls this package's functions, as `module.function`, in one other process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda name, *arguments: process.submit(_call, name, *arguments).result()


@contextmanager
def library(name: str, threads: int, *arguments: Any) -> Iterator[Draw]:
    """One of the pipelines in `libraries.py`."""
    with apart() as call:
        call("libraries.load", name, threads, *arguments)
        yield lambda order: call("libraries.draw", order)


def sd_cpp(program: Path, threads: int, *flags: str) -> Draw:
    def draw(order: Order) -> Drawn:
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
            [sampling] = re.findall(r"sampling completed, taking ([0-9.]+)s", log)
            picture = Image.open(io.BytesIO(output.read_bytes()))
            return Drawn(picture, float(seconds), float(sampling) / order.steps)

    return draw
