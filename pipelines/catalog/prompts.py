"""A1111's prompt syntax: weights, BREAK, and chunks of 75 CLIP tokens."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from instant_clip_tokenizer import Tokenizer

CHUNK_TOKENS = 75
START, END, COMMA = 49406, 49407, 267
_COMMA_REACH = 20
_EMPHASIS = {"(": 1.1, "[": 1 / 1.1}
_SYNTAX = re.compile(
    r"""\\(?P<escaped>[\\()\[\]])
      | (?P<opening>[(\[])
      | :\s*(?P<weight>[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))\s*\)
      | (?P<closing>[)\]])
      | (?P<cut>\bBREAK\b)
      | .""",
    re.VERBOSE | re.DOTALL,
)

Chunk = list[tuple[int, float]]  # token and weight


@dataclass(frozen=True)
class Phrase:
    text: str | None  # None stands for BREAK
    weight: float = 1.0


def parse(prompt: str) -> list[Phrase]:
    """An unclosed bracket reaches to the end; a stray closing one is text."""
    pieces: list[str | None] = []
    spans: list[tuple[int, int, float]] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}
    for found in _SYNTAX.finditer(prompt):
        bracket = "[" if found["closing"] == "]" else "("
        if found["opening"]:
            opened[found["opening"]].append(len(pieces))
        elif (found["closing"] or found["weight"]) and opened[bracket]:
            factor = float(found["weight"] or _EMPHASIS[bracket])
            spans.append((opened[bracket].pop(), len(pieces), factor))
        else:
            pieces.append(None if found["cut"] else found["escaped"] or found[0])
    spans += [(at, len(pieces), _EMPHASIS[b]) for b, starts in opened.items() for at in starts]

    weights = np.ones(len(pieces))
    with np.errstate(all="ignore"):  # an infinite weight is for the caller to refuse
        for start, stop, factor in spans:
            weights[start:stop] *= factor
    phrases: list[Phrase] = []
    for piece, weight in zip(pieces, weights.tolist(), strict=True):
        last = phrases[-1] if phrases else Phrase(None)
        if piece is None:
            phrases.append(Phrase(None))
        elif last.text is not None and last.weight == weight:
            phrases[-1] = Phrase(last.text + piece, weight)
        else:
            phrases.append(Phrase(piece, weight))
    return phrases


@cache
def _tokenizer() -> Any:
    return Tokenizer()


def tokenize(text: str) -> list[int]:
    # The tokenizer would take these two spellings for its control tokens.
    plain = re.sub(r"<(?=(?:start|end)_of_text>)", "< ", text, flags=re.IGNORECASE)
    return list(_tokenizer().encode(unicodedata.normalize("NFC", plain)))


def chunks(prompt: str) -> list[Chunk]:
    """At least one. A chunk that fills soon after a comma hands what follows it to the next."""
    done: list[Chunk] = []
    chunk: Chunk = []
    for phrase in parse(prompt):
        if phrase.text is None:
            done.append(chunk)
            chunk = []
            continue
        for token in tokenize(phrase.text):
            if len(chunk) == CHUNK_TOKENS:
                near = range(CHUNK_TOKENS - _COMMA_REACH, CHUNK_TOKENS)
                commas = [i + 1 for i in near if chunk[i][0] == COMMA and token != COMMA]
                cut = max(commas, default=CHUNK_TOKENS)
                done.append(chunk[:cut])
                chunk = chunk[cut:]
            chunk.append((token, phrase.weight))
    return [*done, chunk] if chunk or not done else done
