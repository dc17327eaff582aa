"""The far end of `Elsewhere`."""

from pipelines.calls import Outputs, Stage
from pipelines.catalog.tasks import NamedFile
from pipelines.elsewhere import Errand
from pipelines.pipeline import Pipeline


def _stage(pipeline: Pipeline, name: str, file: NamedFile | None) -> Stage:
    extras = pipeline.extras
    if file is None:
        return pipeline.stages[name]
    if name == "upscaler":
        return extras.upscalers.get(file).stage
    if name == "tiny_decode":
        return extras.decoders.get(file)
    return (extras.controlnets if name == "controlnet" else extras.photomakers).get(file).stage


def run_errand(pipeline: Pipeline, errand: Errand) -> Outputs:
    stage, adapter = _stage(pipeline, errand.stage, errand.file), pipeline.extras.adapter
    if errand.inputs is None:
        return ()
    patches = [
        tuple((adapter(source).patches[errand.stage], strength) for source, strength in row)
        for row in errand.adapters
    ]
    return stage.run(patches, **errand.inputs)
