"""A run, as the fields and files of its record."""

import json
from typing import Any

from pipelines.tasks import ImageTask, Task, VideoTask
from server.api.errors import problem_of
from server.jobs.records import ImageInfo, PreviewInfo
from server.requests import GenerationRequest, ResolvedRequest

Fields = dict[str, Any]
Files = dict[str, bytes]

RECORD_BYTES = 4096  # what a record is counted as, beside its settings and files
_FIXED = ("seed", "model", "format", "steps", "cfg_scale", "sampler", "scheduler", "upscaler")


def request_file(resolved: ResolvedRequest) -> bytes:
    """Enough for any replica to make the same pictures."""
    fixed = {name: value for name, value in resolved.settings.items() if name in _FIXED}
    fields = resolved.request.model_dump(exclude_unset=True) | fixed
    stored = {"kind": type(resolved.request).__name__.lower(), "fields": fields}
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
    error = problem_of(run.error)[0].model_dump(exclude_none=True) if run.error else None
    fields = {"state": run.state, "images": images, "timings": run.timings, "error": error}
    files = {f"image.{index}": result.picture.data for index, (_, result) in enumerate(results)}
    return under_way(run) | fields, files
