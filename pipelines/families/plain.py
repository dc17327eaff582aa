"""The conditioning of families with one text encoder, or with no use for the picture's size."""

from collections.abc import Sequence

from pipelines.engine.calls import Work
from pipelines.families.base import Inputs
from pipelines.text.encoder import TextEncoder


def condition(
    encoders: Sequence[TextEncoder], prompt: str, clip_skip: int, negative: bool
) -> Work[Inputs]:
    encoded = yield from encoders[0].encode(prompt, clip_skip, normalize=True)
    return {"context": encoded.states}


def size_inputs(width: int, height: int, negative: bool) -> Inputs:
    return {}
