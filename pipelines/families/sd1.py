"""SD 1.x: one CLIP encoder's states, after its final norm."""

from collections.abc import Sequence

from pipelines.calls import Work
from pipelines.families import Inputs
from pipelines.text import Clip


def condition(
    encoders: Sequence[Clip], prompt: str, clip_skip: int, negative: bool
) -> Work[Inputs]:
    encoded = yield from encoders[0].encode(prompt, clip_skip, normalise=True)
    return {"context": encoded.states}


def size_inputs(width: int, height: int, negative: bool) -> Inputs:
    return {}
