"""FLUX.1: a transformer that reads T5's states, CLIP's pooled vector, and for dev a guidance."""

from collections.abc import Sequence

from pipelines.engine.calls import Work
from pipelines.families.base import FamilyModel, Inputs, Prompt
from pipelines.families.flux.controlnet import FluxControlNet
from pipelines.families.flux.transformer import Flux
from pipelines.text.encoder import TextEncoder


def encode_prompt(encoders: Sequence[TextEncoder], prompt: Prompt) -> Work[Inputs]:
    """Return T5's states and CLIP's pooled vector."""
    clip, t5 = encoders
    from_clip = yield from clip.encode(prompt.text)
    from_t5 = yield from t5.encode(prompt.text)
    assert from_clip.pooled is not None
    return {"context": from_t5.states, "pooled": from_clip.pooled}


MODEL = FamilyModel(denoiser=Flux, controlnet=FluxControlNet, encode_prompt=encode_prompt)
