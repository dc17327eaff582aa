"""A run, as the fields and files of its record."""

import json
from typing import Any

from pipelines.request.params import Img2Img, Img2Vid, MediaRequest, Txt2Img, Upscale
from pipelines.tasks import ImageTask, Task, VideoTask
from server.jobs.records import ImageInfo, PreviewInfo
from server.problems import describe_error
from server.requests import GenerationRequest, ResolvedRequest

Fields = dict[str, Any]
Files = dict[str, bytes]

# These names are stored with each job, and are the values of `kind` in POST /jobs.
REQUEST_KINDS: dict[str, type[MediaRequest]] = {
    "txt2img": Txt2Img,
    "img2img": Img2Img,
    "upscale": Upscale,
    "img2vid": Img2Vid,
}
_KIND_NAMES = {schema: name for name, schema in REQUEST_KINDS.items()}

RECORD_BYTES = 4096  # what a record is counted as, beside its settings and files
_FIXED = ("seed", "model", "format", "steps", "cfg_scale", "sampler", "scheduler", "upscaler")


def request_file(resolved: ResolvedRequest) -> bytes:
    """Enough for any replica to make the same pictures."""
    fixed = {name: value for name, value in resolved.settings.items() if name in _FIXED}
    fields = resolved.request.model_dump(exclude_unset=True) | fixed
    stored = {"kind": _KIND_NAMES[type(resolved.request)], "fields": fields}
    return json.dumps(stored | {"labelled": resolved.labelled}).encode()


def most_bytes(task: Task) -> int:
    width, height = task.output_size if isinstance(task, ImageTask) else (task.width, task.height)
    return 3 * width * height * (task.frames if isinstance(task, VideoTask) else 1)


def under_way(run: GenerationRequest) -> Fields:
    previews = {
        index: PreviewInfo(step=told.step, steps=told.steps, width=seen.width, height=seen.height)
        for index, told in run.previews.items()
        if (seen := told.preview)
    }
    return {
        "state": "running" if run.started else "queued",
        "started": run.started,
        "position": run.position,
        "progress": run.fraction,
        "steps": {index: (told.step, told.steps) for index, told in run.progress.items()},
        "previews": previews,
    }


def preview_files(run: GenerationRequest) -> Files:
    return {f"preview.{i}": told.preview.data for i, told in run.previews.items() if told.preview}


def ended(run: GenerationRequest) -> tuple[Fields, Files]:
    results = run.results if run.state == "done" else []
    images = [
        ImageInfo(
            seed=getattr(task, "seed", None),
            width=result.picture.width,
            height=result.picture.height,
            format=task.output.format,
        )
        for task, result in results
    ]
    error = describe_error(run.error).as_dict() if run.error else None
    fields = {"state": run.state, "images": images, "timings": run.timings, "error": error}
    files = {f"image.{index}": result.picture.data for index, (_, result) in enumerate(results)}
    return under_way(run) | fields, files
