"""Release 1's steps of admission, which took a served model and are now in `pipelines.request`."""

from collections.abc import Collection

from pipelines.request import prompt_checks, upscalers
from pipelines.request.adapter_lookup import with_adapters
from pipelines.request.context import ResolveContext
from pipelines.request.image_tasks import check_makes_images, resolve_skip_layers
from pipelines.request.params import Txt2Img
from pipelines.request.task_fields import check_supported
from pipelines.specs.model import ModelSpec
from pipelines.tasks import ImageTask
from server.admission import adapters_of, limits_of
from server.registry.served_model import ServedModel


def _context(served: ServedModel) -> ResolveContext:
    return ResolveContext(served.model, limits_of(served), adapters_of(served))


def find_upscaler(
    field: str, given: str | None, served: ServedModel, more: Collection[str] = ()
) -> upscalers.Upscaler:
    """Call `upscalers.find_upscaler` with the served model's files."""
    return upscalers.find_upscaler(field, given, adapters_of(served), more)


def steer(
    task: ImageTask, request: Txt2Img, named: prompt_checks.RequestedLoras, served: ServedModel
) -> ImageTask:
    """Call `adapter_lookup.with_adapters`."""
    return with_adapters(task, request, named, _context(served))


def check_prompt(field: str, prompt: str, served: ServedModel) -> None:
    """Call `prompt_checks.check_prompt`."""
    prompt_checks.check_prompt(field, prompt, _context(served))


def check_options(request: Txt2Img, sampler: str, model: ModelSpec) -> None:
    """Raise `BadInputError` for a field that the model or the sampler cannot honor."""
    check_makes_images(model)
    check_supported(request, sampler, model)
    resolve_skip_layers(request.slg, model)
