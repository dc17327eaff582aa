"""A real Ray cluster of two nodes, on loopback."""

import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.reference import psnr
from pipelines.checkpoints import demo
from pipelines.tasks import Lora
from tests.support.generation import SAME, demo_pipeline, generate_pixels, named, task
from tests.support.running import environment, free_port, reply_images, serving, until

pytest.importorskip("ray")
pytestmark = pytest.mark.slow
FIELDS = {
    "prompt": "a red circle",
    "negative_prompt": "blurry",
    "width": 64,
    "height": 64,
    "seed": 7,
}
FIELDS |= {"cfg_scale": 4, "sampler": "euler", "scheduler": "simple", "rng": "cpu"}
SETTINGS = """
max_batch = 1

[[workers]]
device = "far/cpu"

[[workers]]
device = "cpu"
placement = { diffusion = "far/CPU" }

[[workers]]
device = "cpu"
"""


def kill_family(pid):
    with suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


@contextmanager
def ray_node(env, log, *flags):
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    command += ["--num-cpus=0", "--num-gpus=0", "--object-store-memory=80000000", *flags]
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=env, stdout=file, stderr=file) as node,
    ):
        try:
            until(lambda: "runtime started" in log.read_text() or node.poll() is not None)
            assert node.poll() is None, log.read_text()
            yield node
        finally:
            kill_family(node.pid)


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory() as folder:  # short, as sockets' paths must be
        residency, port = Path(folder), free_port()
        # Without this file the head asks the clouds' metadata services where it is, stats or no.
        (residency / "ray_bootstrap_config.yaml").write_text("{}")
        (residency / "latentd.toml").write_text(SETTINGS)
        env = environment(
            HOME=folder,
            RAY_TMPDIR=folder,
            RAY_USAGE_STATS_ENABLED="0",
            no_proxy="*",
            PYTHONUNBUFFERED="1",
        )
        env |= {
            "LATENTD_RAY_ADDRESS": f"127.0.0.2:{port}",
            "LATENTD_CONFIG": f"{folder}/latentd.toml",
        }
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        head = (
            "--head",
            f"--port={port}",
            "--node-ip-address=127.0.0.2",
            "--include-dashboard=false",
        )
        far = f"--address=127.0.0.2:{port}", "--node-ip-address=127.0.0.3", "--labels=latentd=far"
        with (
            ray_node(env, residency / "head", *head),
            ray_node(env, residency / "far", *far) as node,
        ):
            yield env, node


def test_a_remote_worker_and_a_remote_component_and_a_node_that_dies(cluster):
    env, far = cluster
    with serving(env=env) as server, ThreadPoolExecutor() as background:
        until(lambda: [each["state"] for each in server.workers()] == ["ready"] * 3)
        status = server.http.get("/devices").json()
        [remote] = (each for each in status["devices"] if each["name"] == "far/cpu")
        assert {(s["worker"], s["component"]) for s in remote["components"]} >= {
            (0, "vae"),
            (1, "diffusion"),
        }
        assert status["workers"][0]["pid"] in {
            each.pid for each in psutil.Process(far.pid).children(True)
        }

        hollow = Lora(named(demo.FOLDER / "loras/hollow.safetensors"))
        styled = reply_images(
            server.post("/txt2img", **FIELDS, steps=5, count=3, loras=[{"name": "hollow"}])
        )
        for seed, image in enumerate(styled, 7):
            assert (
                psnr(image, generate_pixels(demo_pipeline(), task(seed=seed, loras=(hollow,))))
                >= SAME
            )
        assert server.metric("latentd_worker_memory_bytes", worker="1", device="far/cpu") > 10**8

        before = server.metric("latentd_pass_rows_count", stage="diffusion")
        reply = background.submit(server.post, "/txt2img", **FIELDS, steps=50, count=3)
        until(lambda: server.metric("latentd_pass_rows_count", stage="diffusion") > before + 3)
        kill_family(far.pid)
        for seed, image in enumerate(reply_images(reply.result()), 7):
            assert psnr(image, generate_pixels(demo_pipeline(), task(seed=seed, steps=50))) >= SAME
        assert "'far'" in until(lambda: server.workers()[0]["error"]) and server.answers("/readyz")
