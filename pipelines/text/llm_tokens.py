"""A prompt as the tokens of T5 or Qwen, which read it in one piece."""

from typing import Any

from pipelines.text.prompts import Chunk, parse

MAX_TOKENS = 1024
# The words that each model was trained to find before its prompt.
_SYSTEM_PROMPTS = {
    "qwen2": "Describe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
}


def t5_tokens(tokenizer: Any, prompt: str) -> Chunk:
    """With their weights, and the end token. Emphasis does not change how words are cut."""
    phrases = [(" " if each.text is None else each.text, each.weight) for each in parse(prompt)]
    weights = [weight for text, weight in phrases for _ in text]
    encoded = tokenizer.encode("".join(text for text, _ in phrases), add_special_tokens=False)
    pairs = zip(encoded.ids, encoded.offsets, strict=True)
    tokens = [(token, weights[max(0, end - 1)]) for token, (_, end) in pairs]
    return [*tokens, (tokenizer.token_to_id("</s>"), 1.0)]


def chat_tokens(tokenizer: Any, kind: str, prompt: str) -> tuple[list[int], int]:
    """The prompt as a user's turn, and how many tokens at the start the denoiser does not see."""
    start, end = (tokenizer.token_to_id(f"<|im_{mark}|>") for mark in ("start", "end"))

    def plain(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    def turn(role: str, text: str) -> list[int]:
        return [start, *plain(f"{role}\n{text}"), end, *plain("\n")]

    system = turn("system", _SYSTEM_PROMPTS[kind]) if kind in _SYSTEM_PROMPTS else []
    hidden = len(system) + 1 + len(plain("user\n")) if system else 0
    return [*system, *turn("user", prompt), start, *plain("assistant\n")], hidden
