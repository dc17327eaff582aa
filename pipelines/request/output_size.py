"""Chooses and checks the size of a result, in multiples that suit the model's latent format."""

from pipelines.errors import BadInputError
from pipelines.request.context import Limits, ResolveContext, at_most
from pipelines.specs.model import ModelSpec
from pipelines.warning_log import warn


def round_down(side: float, model: ModelSpec) -> int:
    """Return the longest side that the model can generate up to this one, or else its shortest."""
    multiple = model.family.latent_format.size_multiple
    return max(1, int(side) // multiple) * multiple


def round_side(field: str, side: int, model: ModelSpec) -> int:
    """Return `round_down` of a side, with a warning for the field if that changes it."""
    rounded = round_down(side, model)
    if rounded != side:
        multiple = model.family.latent_format.size_multiple
        warn(f"{field} was rounded from {side} to {rounded}, a multiple of {multiple}")
    return rounded


def longest_side(model: ModelSpec, limits: Limits) -> int:
    """Return the longest side that a request may ask for."""
    longest = limits.max_size
    # The denoiser's own limit does not matter where larger images are upscaled from within it.
    longest_generated = limits.max_native_size or limits.max_size
    if model.longest_side and longest_generated > model.longest_side:
        longest = min(longest, model.longest_side)
    return round_down(longest, model)


def default_side(model: ModelSpec, limits: Limits) -> int:
    """Return the side of an image whose request gives none."""
    return min(model.default_size, longest_side(model, limits))


def check_side(field: str, side: int, model: ModelSpec, limit: int) -> int:
    """Return a side that a request gave, or raise `BadInputError` if it cannot be generated."""
    at_most(field, side, limit)
    multiple = model.family.latent_format.size_multiple
    if side % multiple:
        raise BadInputError(field, f"must be a multiple of {multiple}, not {side}")
    return side


def resolve_size(
    width: int | None,
    height: int | None,
    context: ResolveContext,
    *,
    like: tuple[float, float],
    prefix: str = "",
) -> tuple[int, int]:
    """Return a width and a height, for a request that may give both, one or neither.

    With one side, the other follows the shape of `like`. With neither, the size is that of `like`.
    Errors name the fields with the `prefix`.
    """
    model = context.model
    limit = longest_side(model, context.limits)

    def derive(field: str, length: float) -> int:
        side = round_side(field, round(length), model)
        if side > limit:
            raise BadInputError(field, f"would be {side}; give one of at most {limit}")
        return side

    scale = 1.0
    if width:
        scale = check_side(f"{prefix}width", width, model, limit) / like[0]
    if height:
        scale = check_side(f"{prefix}height", height, model, limit) / like[1]
    return (
        width or derive(f"{prefix}width", like[0] * scale),
        height or derive(f"{prefix}height", like[1] * scale),
    )
