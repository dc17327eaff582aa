"""A prompt, through CLIP."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipelines.calls import Call, Stage, Work, finite
from pipelines.catalog.families import Encoder
from pipelines.catalog.prompts import CHUNK_TOKENS, END, START, Chunk, chunks

_CHUNKS_PER_PASS = 32


@dataclass(frozen=True)
class Encoded:
    states: Tensor
    pooled: Tensor | None


def _emphasise(states: Tensor, chunk: Chunk) -> Tensor:
    """A1111's rule: scale each token's state, then restore the chunk's mean."""
    weights = torch.ones(states.shape[1], 1)
    weights[1 : len(chunk) + 1, 0] = torch.tensor([weight for _, weight in chunk])
    weighted = states * weights
    restoring = float(states.mean() / weighted.mean())
    # Where the mean is near zero the ratio is arbitrary, and would wreck the picture.
    return weighted * restoring if 0.2 < restoring < 2 else weighted


@dataclass(frozen=True)
class Clip:
    stage: Stage
    facts: Encoder

    def encode(self, prompt: str, clip_skip: int, *, normalise: bool) -> Work[Encoded]:
        padding = 0 if self.facts.open_clip else END
        options = {"layer": self.facts.unused_layers - clip_skip, "normalise": normalise}
        pieces, calls = chunks(prompt), []
        for chunk in pieces:
            ids = [START, *(token for token, _ in chunk), END]
            tokens = torch.tensor([ids + [padding] * (CHUNK_TOKENS - len(chunk))])
            calls.append(Call(self.stage, {"tokens": tokens} | options, 1 / _CHUNKS_PER_PASS))
        outputs = yield calls
        states = [_emphasise(out[0], chunk) for out, chunk in zip(outputs, pieces, strict=True)]
        pooled = outputs[0][1] if self.facts.projected else None
        return Encoded(finite(torch.cat(states, dim=1), self.stage), pooled)
