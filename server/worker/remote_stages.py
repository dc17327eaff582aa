"""A process that holds a worker's components on a device that the worker cannot open itself."""

import pickle
import threading
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from devices.device import Device
from devices.errors import OutOfMemoryError
from pipelines.engine.calls import Outputs
from pipelines.engine.remote import RemoteCall, RemoteDevice
from pipelines.errors import AdapterError, ModelError, one_line
from pipelines.loading.remote_executor import RemoteCallExecutor
from server.ipc.messages import WorkerConfig, WorkerDiagnostics
from server.ipc.transport import open_transport
from server.worker import entrypoints
from server.worker.loading import open_pipeline


def _send(pipe: Connection, message: object) -> None:
    """The pipe's own pickler would move tensors through shared memory, which containers ration."""
    pipe.send_bytes(pickle.dumps(message))


class RemoteStageClient:
    """The worker's end. Any failure but the expected ones ends the worker, and so the guest."""

    def __init__(self, worker_config: WorkerConfig, device: Device) -> None:
        self.device, self.diagnostics = device, WorkerDiagnostics()
        self._talking = threading.Lock()
        self._link = open_transport(
            entrypoints.run_remote_stages, device.node, worker_config.ray_address
        )
        self.send((worker_config, device))

    def send(self, message: Any) -> Outputs:
        try:
            with self._talking:
                self._link.send(pickle.dumps(message))
                outcome, self.diagnostics = pickle.loads(self._link.receive())
        except (EOFError, OSError) as error:
            why = self._link.failure or "its process has ended"
            raise RuntimeError(f"{self.device.name} is lost: {why}") from error
        if isinstance(outcome, Exception):
            raise outcome
        outputs: Outputs = outcome
        return outputs


def _not_here(errand: RemoteCall) -> NoReturn:
    raise RuntimeError(f"{errand.stage} is not in this process")


def _portable(error: Exception) -> Exception:
    expected = isinstance(error, OutOfMemoryError | AdapterError | ModelError)
    return error if expected else RuntimeError(one_line(error))


def serve(pipe: Connection, worker_config: WorkerConfig, device: Device) -> None:
    others = {d: RemoteDevice(d.name, _not_here) for d in worker_config.plan.devices if d != device}
    # The worker decides the prediction type, which no network needs.
    model = replace(worker_config.model, prediction=worker_config.model.prediction or "epsilon")
    try:
        opened = open_pipeline(replace(worker_config, model=model), others)
    except Exception as error:
        return _send(pipe, (_portable(error), WorkerDiagnostics()))
    errands = RemoteCallExecutor(opened.pipeline)
    outcome: Outputs | Exception = ()
    while True:
        _send(pipe, (outcome, opened.diagnostics()))
        errand = pipe.recv()
        try:
            with torch.inference_mode():
                outcome = errands.run(errand)
        except Exception as error:
            outcome = _portable(error)
