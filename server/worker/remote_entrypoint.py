"""Entry point of a worker's own child process. It imports torch only once it runs."""

from contextlib import suppress
from multiprocessing.connection import Connection

from devices.device import Device
from server.ipc.messages import WorkerConfig
from server.logs import configure_logging
from server.worker.bootstrap import prepare_process, set_thread_count


def run_remote_stages(pipe: Connection, worker_config: WorkerConfig, device: Device) -> None:
    """Set up the process's environment, then run the worker's stages that are on `device`."""
    prepare_process([device.backend])
    configure_logging(worker_config.logs, f"worker {worker_config.plan.index}, {device.name}: ")
    if device.node and device.threads:
        set_thread_count(device.threads)
    from server.worker.remote_stages import serve

    with suppress(EOFError, OSError):  # the worker has gone
        serve(pipe, worker_config, device)
