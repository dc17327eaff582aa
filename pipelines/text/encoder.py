"""A prompt, through a text encoder."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from devices.layers.lora import LoraPatches
from pipelines.engine.calls import ForwardCall, Stage, Work, require_finite
from pipelines.specs.family import EncoderSpec
from pipelines.text.llm_tokens import chat_tokens, t5_tokens
from pipelines.text.prompts import CHUNK_TOKENS, END, MARK, START, chunks

_CHUNKS_PER_PASS = 32
_TOKENS_PER_PASS = 2048
_LENGTH_STEP = 32  # where padding changes nothing, prompts are padded to it and so share passes


@dataclass(frozen=True)
class Encoded:
    states: Tensor
    pooled: Tensor | None = None


def _emphasise(states: Tensor, weights: list[float]) -> Tensor:
    """A1111's rule: scale each token's state, then restore the mean."""
    weighted = states * torch.tensor(weights + [1.0] * (states.shape[1] - len(weights)))[:, None]
    restoring = float(states.mean() / weighted.mean())
    # Where the mean is near zero the ratio is arbitrary, and would wreck the picture.
    return weighted * restoring if 0.2 < restoring < 2 else weighted


@dataclass(frozen=True)
class TextEncoder:
    stage: Stage
    spec: EncoderSpec
    tokenizer: Any = None  # of T5 or Qwen
    patches: LoraPatches = ()  # these three are a job's own
    words: dict[str, list[int]] = field(default_factory=dict)
    vectors: Tensor | None = None  # for the words' negative tokens

    def encode(self, prompt: str, clip_skip: int = 1, *, normalize: bool = False) -> Work[Encoded]:
        """`clip_skip` and `normalise` concern CLIP alone."""
        if self.spec.kind == "clip":
            return (yield from self._clip(prompt, clip_skip, normalize))
        read = self._t5 if self.spec.kind == "t5" else self._qwen
        return Encoded(require_finite((yield from read(prompt)), self.stage))

    def _clip(self, prompt: str, clip_skip: int, normalize: bool) -> Work[Encoded]:
        padding = 0 if self.spec.open_clip else END
        options = {"layer": self.spec.unused_layers - clip_skip, "normalize": normalize}
        pieces, calls = chunks(prompt, self.words), []
        for chunk in pieces:
            ids = [START, *(token - MARK * (token >= MARK) for token, _ in chunk), END]
            tokens = torch.tensor([ids + [padding] * (CHUNK_TOKENS - len(chunk))])
            inputs = {"tokens": tokens} | options
            if self.vectors is not None:
                inputs["vectors"] = self.vectors[(-1 - tokens).clamp(min=0)]
            calls.append(ForwardCall(self.stage, inputs, 1 / _CHUNKS_PER_PASS, self.patches))
        outputs = yield calls
        states = [
            _emphasise(output[0], [1.0, *(weight for _, weight in chunk)])
            for output, chunk in zip(outputs, pieces, strict=True)
        ]
        return Encoded(require_finite(torch.cat(states, dim=1), self.stage), outputs[0][1])

    def _run(self, ids: list[int], length: int, *, masked: bool) -> Work[Tensor]:
        inputs = {"tokens": torch.tensor([ids + [0] * (length - len(ids))])}
        if masked:
            inputs["mask"] = torch.arange(length)[None] < len(ids)
        [(states,)] = yield [
            ForwardCall(self.stage, inputs, length / _TOKENS_PER_PASS, self.patches)
        ]
        return states

    def _t5(self, prompt: str) -> Work[Tensor]:
        spec, tokens = self.spec, t5_tokens(self.tokenizer, prompt)
        kept = length = max(len(tokens), spec.padded_to)
        if spec.kept_padding is not None:
            kept = min(len(tokens) + spec.kept_padding, length)
        if spec.masked:
            length = kept + -kept % _LENGTH_STEP
        states = yield from self._run([token for token, _ in tokens], length, masked=spec.masked)
        return _emphasise(states[:, :kept], [weight for _, weight in tokens])

    def _qwen(self, prompt: str) -> Work[Tensor]:
        ids, hidden = chat_tokens(self.tokenizer, self.spec.kind, prompt)
        # No token sees those after it, so the padding needs no mask.
        states = yield from self._run(ids, len(ids) + -len(ids) % _LENGTH_STEP, masked=False)
        return states[:, hidden : len(ids)]
