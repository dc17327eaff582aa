"""Runs the calls that a `RemoteDevice` sends, in the process that holds the stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from devices.errors import DeviceError, ForwardError, OutOfMemoryError
from pipelines.engine.calls import Outputs, Stage
from pipelines.engine.remote import RemoteCall
from pipelines.errors import RECOVERABLE_ERRORS, one_line
from pipelines.loading.pipeline import Pipeline
from pipelines.lora.loader import LoadedLora
from pipelines.tasks import NamedFile


class RemoteCallExecutor:
    """Loads the files that a call names, and runs its forward pass on a local pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # By stage and source. The next step needs the same LoRAs, even if the cache dropped them.
        self._last_loras: dict[str, dict[Any, LoadedLora]] = {}

    def run(self, call: RemoteCall) -> Outputs:
        """Run one call. A call without inputs only loads its stage's file."""
        with _failing_one_request():
            stage = self._find_stage(call.stage, call.file)
            if call.inputs is None:
                return ()
            loras = self._load_loras(call)
            patches = [
                tuple((loras[source].patches[call.stage], strength) for source, strength in row)
                for row in call.adapters
            ]
        return stage.run(patches, **call.inputs)

    def _find_stage(self, name: str, file: NamedFile | None) -> Stage:
        if file is None:
            return self._pipeline.stages[name]
        aux_models = self._pipeline.aux_models
        if name == "upscaler":
            return aux_models.upscalers.get(file).stage
        if name == "tiny_decode":
            return aux_models.decoders.get(file)
        if name == "controlnet":
            return aux_models.controlnets.get(file).stage
        return aux_models.photomakers.get(file).stage

    def _load_loras(self, call: RemoteCall) -> dict[Any, LoadedLora]:
        previous = self._last_loras.get(call.stage, {})
        sources = {source for row in call.adapters for source, _ in row}
        loras = {
            source: previous.get(source) or self._pipeline.aux_models.adapter(source)
            for source in sources
        }
        self._last_loras[call.stage] = loras
        return loras


@contextmanager
def _failing_one_request() -> Iterator[None]:
    """Make an unexpected error while loading a request's files a recoverable one.

    A local stage's files are loaded by the task itself, so such an error fails only that task.
    Here they are loaded inside a forward pass, where it would end the worker.
    """
    try:
        yield
    except (*RECOVERABLE_ERRORS, DeviceError):
        raise
    except MemoryError as error:
        raise OutOfMemoryError(one_line(error)) from error
    except Exception as error:
        raise ForwardError(one_line(error)) from error
