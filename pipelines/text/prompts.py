"""A1111's prompt syntax: weights, BREAK, and chunks of 75 CLIP tokens."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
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
# Words with tokens of their own. Token -n is learnt vector n-1, and adding MARK flags a token.
Words = Mapping[str, Sequence[int]]
MARK = 2**20
_TRIGGER = re.compile(r"(\w+)\s+img\b", re.IGNORECASE)  # PhotoMaker's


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


def _finder(words: Collection[str]) -> re.Pattern[str]:
    """Whole words in any letter case, also after ComfyUI's `embedding:`."""
    choices = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?:embedding:|(?<![\w-]))({choices})(?![\w-])")


def words_in(prompt: str, words: Collection[str]) -> list[str]:
    return [w for each in parse(prompt) for w in _finder(words).findall((each.text or "").lower())]


def learnt_words(words: Sequence[str], counts: Sequence[int]) -> dict[str, list[int]]:
    ends = list(accumulate(counts, initial=0))
    return {word: [-1 - n for n in range(*ends[i : i + 2])] for i, word in enumerate(words)}


def has_one_trigger(prompt: str) -> bool:
    found = [each for phrase in parse(prompt) for each in _TRIGGER.findall(phrase.text or "")]
    return len(found) == 1 == len(re.findall(r"\bimg\b", prompt, re.IGNORECASE))


def without_trigger(prompt: str) -> str:
    return _TRIGGER.sub(r"\1", prompt)


def marked_word(prompt: str, times: int) -> dict[str, list[int]]:
    """The word before the trigger, with its last token marked and repeated."""
    [found] = _TRIGGER.finditer(prompt)
    *first, last = tokenize(found[1])
    return {found[0].lower(): first + [MARK + last] * times}


def marked_places(pieces: list[Chunk]) -> list[int]:
    """Among the chunks' states, where each chunk has a start and an end."""
    places = ((i, j, token) for i, c in enumerate(pieces) for j, (token, _) in enumerate(c, 1))
    return [i * (CHUNK_TOKENS + 2) + j for i, j, token in places if token >= MARK]


def _runs(text: str, words: Words) -> list[Sequence[int]]:
    """Tokens that must stay in one chunk."""
    runs: list[Sequence[int]] = []
    for index, piece in enumerate(_finder(words).split(text.lower()) if words else [text]):
        runs += [words[piece][:CHUNK_TOKENS]] if index % 2 else ([each] for each in tokenize(piece))
    return runs


def chunks(prompt: str, words: Words | None = None) -> list[Chunk]:
    """At least one. A chunk that fills soon after a comma hands what follows it to the next."""
    done: list[Chunk] = []
    chunk: Chunk = []
    for phrase in parse(prompt):
        if phrase.text is None:
            done.append(chunk)
            chunk = []
            continue
        for run in _runs(phrase.text, words or {}):
            while len(chunk) + len(run) > CHUNK_TOKENS:
                near = range(CHUNK_TOKENS - _COMMA_REACH, CHUNK_TOKENS)
                full = len(chunk) == CHUNK_TOKENS and run[0] != COMMA
                cut = max(
                    (i + 1 for i in near if full and chunk[i][0] == COMMA), default=len(chunk)
                )
                done.append(chunk[:cut])
                chunk = chunk[cut:]
            chunk += [(token, phrase.weight) for token in run]
    return [*done, chunk] if chunk or not done else done
