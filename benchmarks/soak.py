"""Tracks memory and probe times under mixed requests: `python -m benchmarks.soak`."""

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


def _input_image() -> str:
    """Return a small JPEG in base64."""
    file = io.BytesIO()
    Image.radial_gradient("L").resize((96, 80)).save(file, "jpeg")
    return base64.b64encode(file.getvalue()).decode()


def _send_random_request(http: httpx.Client, image: str, seed: int) -> int:
    """Send a request that depends on the seed, and return its status. One in eight is invalid."""
    rng = random.Random(seed)
    prompt = f"a red circle {seed}"
    lora_weight = rng.random()
    if rng.random() < 0.2:
        prompt += f" <lora:hollow:{lora_weight:.2f}>"
    fields: dict[str, Any] = {
        "prompt": prompt,
        "width": rng.choice([64, 64, 128, 256]),
        "height": rng.choice([64, 64, 128]),
        "steps": rng.randint(1, 2),
    }
    openai_fields = {"prompt": prompt, "size": "64x64", "steps": 2, "stream": True}
    route, body = rng.choice(
        [
            ("/txt2img", fields | {"format": rng.choice(["png", "jpeg", "webp"])}),
            ("/txt2img", fields | {"control_image": image}),
            ("/txt2img", fields | {"sampler": "wrong"}),
            ("/img2img", fields | {"image": image, "mask": image}),
            ("/upscale", {"image": image}),
            ("/sdapi/v1/txt2img", fields),
            ("/v1/images/generations", openai_fields),
            ("/jobs", fields),
        ]
    )
    reply = http.post(route, json=body)
    job = reply.headers.get("Location")
    if job and rng.random() < 0.3:
        reply = http.delete(job)
    elif job:
        reply = http.get(f"{job}/images/0?wait=1")
    return reply.status_code


def _time_probes(url: str, pipe: Connection) -> None:
    """Time /healthz until the pipe gets a message, and then send back the times.

    This runs in a process of its own, so that it never waits for the clients' threads.
    """
    seconds = []
    with httpx.Client(trust_env=False) as http:
        while not pipe.poll(0.05):
            started = time.perf_counter()
            http.get(f"{url}/healthz").raise_for_status()
            seconds.append(time.perf_counter() - started)
    pipe.send(seconds)


def _apply_load(server: Replica, requests: int, clients: int) -> None:
    """Send the requests in ten parts, and print the server's memory after each."""
    statuses: Counter[int] = Counter()
    busy_memory = []
    idle_memory = []
    part_size = requests // 10
    with (
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http,
        ThreadPoolExecutor(clients) as threads,
    ):
        send = partial(_send_random_request, http, _input_image())
        for first in range(0, requests, part_size):
            statuses.update(threads.map(send, range(first, first + part_size)))
            busy_memory.append(server.memory())
            time.sleep(3)  # an idle worker returns freed memory to the system
            idle_memory.append(server.memory())
            sizes = f"{busy_memory[-1] / 1e6:.0f} MB, and {idle_memory[-1] / 1e6:.0f} MB at rest"
            print(f"After {first + part_size}: {sizes}", flush=True)
    busy_growth = busy_memory[-1] / busy_memory[0] - 1
    idle_growth = idle_memory[-1] / idle_memory[0] - 1
    print(f"\nMemory grew by {busy_growth:.1%}, and by {idle_growth:.1%} at rest.")
    print(f"Statuses: {dict(statuses)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        server = Replica(Path(folder))
        try:
            for probe in ("/healthz", "/readyz"):
                server.wait_for(probe)
                print(f"{probe} answered {time.perf_counter() - started:.1f} s after the start")
            pipe, child_pipe = multiprocessing.Pipe()
            prober = multiprocessing.Process(
                target=_time_probes, args=(server.url, child_pipe), daemon=True
            )
            prober.start()
            _apply_load(server, args.requests, args.clients)
            pipe.send(None)
            probe_seconds = pipe.recv()
        finally:
            server.kill()
    p99 = statistics.quantiles(probe_seconds, n=100)[-1]
    print(f"/healthz p99 of {len(probe_seconds)}: {1000 * p99:.1f} ms")


if __name__ == "__main__":
    main()
