"""What the server itself costs and gains: its start, its share of a request, and batching."""

import base64
import io
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from PIL import Image

from benchmarks import peers
from benchmarks.races import fresh
from benchmarks.reports import table, verdict
from pipelines.media.image_files import encode_image
from pipelines.tasks import OutputOptions

_CLIENTS = 8


def crowd_seconds(draw: peers.Draw, order: peers.Order, clients: int, first: int = 0) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(draw, (fresh(order, first + i) for i in range(clients))))
    return time.perf_counter() - started


def _encoding_seconds(data: str) -> float:
    picture = Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")
    started = time.perf_counter()
    encode_image(picture, OutputOptions())
    return time.perf_counter() - started


def _overhead(threads: int) -> float:
    """All that the client waits for, less the networks' time and the picture's encoding."""
    order, seconds = peers.Order(width=64, height=64, steps=1), []
    with (
        peers.latentd_url(threads, "--device=cpu") as url,
        closing(HTTPConnection(urlsplit(url).netloc)) as http,
    ):
        for turn in range(200):
            body, started = json.dumps(asdict(fresh(order, turn))).encode(), time.perf_counter()
            http.request("POST", "/txt2img", body)
            content = http.getresponse().read()
            taken, reply = time.perf_counter() - started, json.loads(content)
            networks = sum(v for k, v in reply["timings"].items() if k not in ("total", "queue"))
            seconds.append(taken - networks - _encoding_seconds(reply["images"][0]["data"]))
    return statistics.median(seconds)


def measure(model: Path, threads: int, rounds: int) -> str:
    order, starts = peers.Order(width=256, height=256, steps=3), []
    crowds: dict[int, list[float]] = {_CLIENTS: [], 1: []}
    for turn in range(rounds):
        for batch, seconds in crowds.items():
            flags, began = (f"--model={model}", f"--max-batch={batch}"), time.perf_counter()
            with peers.latentd(threads, "--device=cpu", *flags) as draw:
                starts.append(time.perf_counter() - began)
                seconds.append(crowd_seconds(draw, order, _CLIENTS, turn * _CLIENTS))
    start, (on, off) = statistics.median(starts), map(statistics.median, crowds.values())
    overhead = 1000 * _overhead(threads)
    rows = [
        (
            "From start to ready, SD 1.5, file cached",
            f"{start:.1f} s",
            verdict("15 s", start <= 15),
        ),
        ("Added to a request", f"{overhead:.1f} ms", verdict("10 ms", overhead < 10)),
        ("Eight clients, 256x256, 3 steps, `--max-batch 1`", f"{off:.1f} s", ""),
        ("The same with batching", f"{on:.1f} s", verdict("no slower", on <= off)),
    ]
    return table(("What", "Median", "Target"), rows)
