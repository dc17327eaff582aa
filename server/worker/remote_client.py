"""The worker's end of a process that runs remote stages."""

import pickle
import threading
from typing import Any

from devices.device import Device
from devices.errors import DeviceError
from pipelines.engine.calls import Outputs
from server.ipc.messages import WorkerConfig, WorkerDiagnostics
from server.ipc.spawn import open_transport
from server.worker.remote_entrypoint import run_remote_stages


class RemoteStageClient:
    """Starts a process that loads the components on `device`, and sends it calls one at a time.

    The process ends when the worker does.
    """

    def __init__(self, worker_config: WorkerConfig, device: Device) -> None:
        self.device = device
        self.diagnostics = WorkerDiagnostics()  # as of the last reply
        self._lock = threading.Lock()
        self._transport = open_transport(run_remote_stages, device.node, worker_config.ray_address)
        self.send((worker_config, device))

    def send(self, message: Any) -> Outputs:
        """Send a message, and return the outputs in the reply or raise the error in it.

        Losing the process counts as a `DeviceError`, as no later request could succeed either.
        """
        try:
            with self._lock:
                self._transport.send(pickle.dumps(message))
                outcome, self.diagnostics = pickle.loads(self._transport.receive())
        except (EOFError, OSError) as error:
            reason = self._transport.failure or "its process has ended"
            raise DeviceError(f"{self.device.name} is lost: {reason}") from error
        if isinstance(outcome, Exception):
            raise outcome
        outputs: Outputs = outcome
        return outputs
