"""Entry points of child processes. They import torch as they run, so the front never does."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tqdm import tqdm

from devices import host as machine
from devices.device import Device, PrecisionName
from server.ipc.messages import WorkerConfig
from server.logs import configure_logging


def _prepare(backends: Iterable[str]) -> None:
    """A signal may reach the whole process group, but ending a child is the front's job."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(20_000)  # the imports make a million objects, and no garbage

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak
    if "vulkan" in backends:
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch_musa would take Vulkan's slot


def report_devices(pipe: Connection, names: list[str]) -> None:
    """Each back end's name and then its answer, so that the front knows which one crashed."""
    _prepare(names if names == ["vulkan"] else [])
    from devices.discovery import backends, devices_of

    pipe.send(names := names or list(backends()))
    for name in names:
        pipe.send(devices_of(name))


def examine(pipe: Connection, device: Device, precision: PrecisionName) -> None:
    _prepare([device.backend])
    from devices.conformance import examine

    for finding in examine(device, precision):
        pipe.send(finding)
    pipe.send(True)


def run_worker(pipe: Connection, worker_config: WorkerConfig) -> None:
    plan = worker_config.plan
    _prepare([device.backend for device in plan.devices if device not in plan.apart])
    configure_logging(worker_config.logs, f"worker {plan.index}: ")
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(plan.threads)
    if plan.uses_cpu:
        os.nice(5)  # so that the front answers probes while every core computes
        # oneDNN would keep code for a thousand shapes, and each batch size is another.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
        machine.tune_allocator(frugal=worker_config.low_memory)
    # torch's own choice is a temporary folder.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser())
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache / "latentd" / "compiled"))
    from server.worker.main import serve

    serve(pipe, worker_config)


def run_remote_stages(pipe: Connection, worker_config: WorkerConfig, device: Device) -> None:
    _prepare([device.backend])
    configure_logging(worker_config.logs, f"worker {worker_config.plan.index}, {device.name}: ")
    if device.node and device.threads:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(device.threads)
    from server.worker.remote_stages import serve

    with suppress(EOFError, OSError):  # its worker has gone
        serve(pipe, worker_config, device)
