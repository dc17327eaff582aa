"""Generated prompts either resolve, or are refused with an error that names the field."""

import random
from collections import Counter

import pytest

from pipelines.checkpoints.file_index import FileIndex
from pipelines.errors import BadInputError
from pipelines.request.context import AdapterFiles
from pipelines.request.field_types import MAX_PROMPT_CHARACTERS
from pipelines.request.params import Txt2Img
from pipelines.request.resolve import resolve
from pipelines.request.validation import validate
from pipelines.text import prompts
from tests.pipelines.request.test_adapter_lookup import MODEL, WIDTH, write

PIECES = [
    *"()[]<>:\\,|= \n\0",
    *(":1.2)", ":-.5)", ": 1e3 )", "9" * 400, " BREAK ", " img ", "<|endoftext|>", "<end_of_text>"),
    *("<lora:", "<lora:x>", "<LYCO:x:", ":0.5", ":nan", ":dyn=2", ":te=", ":lbw=A,B", "<hypernet:"),
    *(
        " cat ",
        "embedding:",
        "CAT",
        " old ",
        "İ",
        "ß",
        "猫",
        "٣",
        "e\u0301",
        "\u202e",
        "👩‍🎨",
        "\ud800",
    ),
]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    write(root / "loras/x.safetensors")
    for name, width in (("cat", WIDTH), ("İ", WIDTH), ("(猫", WIDTH), ("old", 3)):
        write(root / f"embeddings/{name}.safetensors", {"emb_params": (2, width)})
    return AdapterFiles(**{kind: FileIndex("", (root / kind,)) for kind in ("loras", "embeddings")})


def outcome(prompt, adapters):
    """Read a prompt as the front and then a worker does."""
    try:
        [task] = resolve(validate(Txt2Img, {"prompt": prompt}), MODEL, adapters=adapters).tasks
    except BadInputError as error:
        assert {each.field for each in error.errors} <= {"prompt", "loras"}
        assert len(str(error).encode()) < 2000
        return "refused"
    words = [word for word, _ in task.embeddings]
    chunks = prompts.chunks(task.prompt, prompts.embedding_tokens(words, [2] * len(words)))
    assert all(len(chunk) <= prompts.CHUNK_TOKENS for chunk in chunks)
    assert all(abs(weight) <= 100 for chunk in chunks for _, weight in chunk)
    used = {token for chunk in chunks for token, _ in chunk if token < 0}
    assert len(used) == 2 * len(words)
    return "resolved"


def test_random_prompts(adapters):
    rng = random.Random(0)
    generated = ("".join(rng.choices(PIECES, k=rng.randrange(25))) for _ in range(500))
    outcomes = Counter(outcome(prompt, adapters) for prompt in generated)
    assert min(outcomes["resolved"], outcomes["refused"]) > 30


@pytest.mark.parametrize("piece", ["a", "(a", "[a]", ":1", "<lora:", "<lora:x:=", " ", "猫"])
def test_the_longest_prompts(adapters, piece):
    prompt = piece * (MAX_PROMPT_CHARACTERS // len(piece) - 1) + ">"
    outcome(prompt, adapters)
    assert not prompts.has_one_trigger(prompt)
