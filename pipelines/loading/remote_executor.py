"""The far end of `Elsewhere`."""

from typing import Any

from pipelines.engine.calls import Outputs, Stage
from pipelines.engine.remote import RemoteCall
from pipelines.loading.pipeline import Pipeline
from pipelines.lora.loader import LoadedLora
from pipelines.tasks import NamedFile


def _stage(pipeline: Pipeline, name: str, file: NamedFile | None) -> Stage:
    aux_models = pipeline.aux_models
    if file is None:
        return pipeline.stages[name]
    if name == "upscaler":
        return aux_models.upscalers.get(file).stage
    if name == "tiny_decode":
        return aux_models.decoders.get(file)
    return (
        (aux_models.controlnets if name == "controlnet" else aux_models.photomakers).get(file).stage
    )


class RemoteCallExecutor:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._in_use: dict[
            str, dict[Any, LoadedLora]
        ] = {}  # by stage: its last pass's, cached or not

    def run(self, errand: RemoteCall) -> Outputs:
        stage = _stage(self._pipeline, errand.stage, errand.file)
        if errand.inputs is None:
            return ()
        earlier, load = self._in_use.get(errand.stage, {}), self._pipeline.aux_models.adapter
        sources = {source for row in errand.adapters for source, _ in row}
        loaded = self._in_use[errand.stage] = {s: earlier.get(s) or load(s) for s in sources}
        patches = [
            tuple((loaded[source].patches[errand.stage], strength) for source, strength in row)
            for row in errand.adapters
        ]
        return stage.run(patches, **errand.inputs)
