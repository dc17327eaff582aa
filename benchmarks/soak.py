"""Memory and probe times under thousands of mixed requests: `python -m benchmarks.soak`."""

import argparse
import base64
import io
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
from PIL import Image

from benchmarks.replicas import Replica


def _picture() -> str:
    Image.radial_gradient("L").resize((96, 80)).save(file := io.BytesIO(), "jpeg")
    return base64.b64encode(file.getvalue()).decode()


def _request(http: httpx.Client, image: str, seed: int) -> int:
    rng = random.Random(seed)
    prompt = f"a red circle {seed}" + f" <lora:hollow:{rng.random():.2f}>" * (rng.random() < 0.2)
    size = {"width": rng.choice([64, 64, 128, 256]), "height": rng.choice([64, 64, 128])}
    fields: dict[str, Any] = {"prompt": prompt, "steps": rng.randint(1, 2), **size}
    route, body = rng.choice(
        [
            ("/txt2img", fields | {"format": rng.choice(["png", "jpeg", "webp"])}),
            ("/txt2img", fields | {"control_image": image}),
            ("/txt2img", fields | {"sampler": "wrong"}),
            ("/img2img", fields | {"image": image, "mask": image}),
            ("/upscale", {"image": image}),
            ("/sdapi/v1/txt2img", fields),
            (
                "/v1/images/generations",
                {"prompt": prompt, "size": "64x64", "steps": 2, "stream": True},
            ),
            ("/jobs", fields),
        ]
    )
    reply = http.post(route, json=body)
    if job := reply.headers.get("Location"):
        reply = http.delete(job) if rng.random() < 0.3 else http.get(f"{job}/images/0?wait=1")
    return reply.status_code


def _probe(url: str, pipe: Connection) -> None:
    """In a process of its own, so that it never waits for the clients' threads."""
    seconds = []
    with httpx.Client(trust_env=False) as http:
        while not pipe.poll(0.05):
            started = time.perf_counter()
            http.get(f"{url}/healthz").raise_for_status()
            seconds.append(time.perf_counter() - started)
    pipe.send(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.clients) as threads:
        started, server = time.perf_counter(), Replica(Path(folder))
        try:
            for probe in ("/healthz", "/readyz"):
                server.wait_for(probe)
                print(f"{probe} answered {time.perf_counter() - started:.1f} s after the start")
            pipe, far_end = multiprocessing.Pipe()
            multiprocessing.Process(target=_probe, args=(server.url, far_end), daemon=True).start()
            send = partial(
                _request,
                httpx.Client(base_url=server.url, timeout=300, trust_env=False),
                _picture(),
            )
            statuses, memory, tenth = Counter[int](), [], args.requests // 10
            for first in range(0, args.requests, tenth):
                statuses.update(threads.map(send, range(first, first + tenth)))
                busy = server.memory()
                time.sleep(3)  # an idle worker gives freed memory back
                memory.append((busy, server.memory()))
                sizes = f"{busy / 1e6:.0f} MB, and {memory[-1][1] / 1e6:.0f} MB at rest"
                print(f"After {first + tenth}: {sizes}", flush=True)
            pipe.send(None)
            probes = pipe.recv()
        finally:
            server.stop(gently=False)
    hot, rested = (last / first - 1 for first, last in zip(memory[0], memory[-1], strict=True))
    print(f"\nMemory grew by {hot:.1%}, and by {rested:.1%} at rest. Statuses: {dict(statuses)}")
    print(f"/healthz p99 of {len(probes)}: {1000 * statistics.quantiles(probes, n=100)[-1]:.1f} ms")


if __name__ == "__main__":
    main()
