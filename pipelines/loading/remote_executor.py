"""The far end of `Elsewhere`."""

from typing import Any

from pipelines.engine.calls import Outputs, Stage
from pipelines.engine.remote import Errand
from pipelines.loading.pipeline import Pipeline
from pipelines.lora.loader import Loaded
from pipelines.tasks import NamedFile


def _stage(pipeline: Pipeline, name: str, file: NamedFile | None) -> Stage:
    extras = pipeline.extras
    if file is None:
        return pipeline.stages[name]
    if name == "upscaler":
        return extras.upscalers.get(file).stage
    if name == "tiny_decode":
        return extras.decoders.get(file)
    return (extras.controlnets if name == "controlnet" else extras.photomakers).get(file).stage


class Errands:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._in_use: dict[str, dict[Any, Loaded]] = {}  # by stage: its last pass's, cached or not

    def run(self, errand: Errand) -> Outputs:
        stage = _stage(self._pipeline, errand.stage, errand.file)
        if errand.inputs is None:
            return ()
        earlier, load = self._in_use.get(errand.stage, {}), self._pipeline.extras.adapter
        sources = {source for row in errand.adapters for source, _ in row}
        loaded = self._in_use[errand.stage] = {s: earlier.get(s) or load(s) for s in sources}
        patches = [
            tuple((loaded[source].patches[errand.stage], strength) for source, strength in row)
            for row in errand.adapters
        ]
        return stage.run(patches, **errand.inputs)
