"""T5's and Qwen's tokenizers, from a tokenizer.json, a diffusers folder or a GGUF file."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from pipelines.errors import ModelError, one_line
from pipelines.formats.gguf_file import read_fields
from pipelines.specs.model import ModelSpec

# Every T5 shares one vocabulary, and so do Qwen2.5 and Qwen3. These repositories are not gated.
HUB_REPOSITORIES = {"t5": "google-t5/t5-small", "qwen": "Qwen/Qwen3-4B"}
FOLDER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json")
LANDMARKS = {"t5": "</s>", "qwen": "<|im_start|>"}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def beside(model: ModelSpec) -> Path | None:
    """The tokenizer that came with the model's last text encoder, if one did."""
    header = model.text_encoders[-1].header
    if model.tokenizer_kind is None:
        return None
    if header.gguf and "tokenizer.ggml.model" in header.metadata:
        return header.path
    if not header.path.is_dir():
        return None
    sibling = header.path.parent / header.path.name.replace("text_encoder", "tokenizer")
    for folder in (header.path, sibling):
        whole, *pieces = ((folder / name).exists() for name in FOLDER_FILES)
        if whole or all(pieces):
            return folder
    return None


def _qwen(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> Any:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def _from_gguf(path: Path) -> Any:
    fields = {k.removeprefix("tokenizer.ggml."): v.value for k, v in read_fields(path).items()}
    tokens = fields["tokens"]
    if fields["model"] != "t5":
        merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
        return _qwen({token: index for index, token in enumerate(tokens)}, merges)
    kinds = fields["token_type"]
    # The fillers that bring the list to the table's size must never match a prompt's text.
    pieces = [
        ("\0" + token if kind == TokenType.UNUSED else token, score)
        for token, score, kind in zip(tokens, fields["scores"], kinds, strict=True)
    ]
    tokenizer = Tokenizer(models.Unigram(pieces, tokens.index("<unk>")))
    table = bytes(fields.get("precompiled_charsmap", ()))
    tokenizer.normalizer = normalizers.Precompiled(table) if table else normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    return tokenizer


def _read(path: Path) -> Any:
    if (path / "tokenizer.json").exists():
        path /= "tokenizer.json"
    if path.is_dir():
        vocabulary, merges = models.BPE.read_file(
            str(path / "vocab.json"), str(path / "merges.txt")
        )
        return _qwen(vocabulary | json.loads((path / "added_tokens.json").read_bytes()), merges)
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return _from_gguf(path)
    return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))


@cache
def load(path: Path) -> Any:
    try:
        tokenizer = _read(path)
    except Exception as error:  # the library raises plain Exceptions
        raise ModelError(f"{path}: no tokenizer can be read from it ({one_line(error)})") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # in a prompt, "<|im_end|>" is text
    return tokenizer


def tokenizer_of(model: ModelSpec) -> Any:
    assert model.tokenizer is not None and model.tokenizer_kind is not None
    tokenizer, rows = load(model.tokenizer), model.text_encoders[-1].config["vocab_size"]
    landmark = tokenizer.token_to_id(LANDMARKS[model.tokenizer_kind])
    if landmark is None or tokenizer.get_vocab_size() > rows:
        raise ModelError(f"{model.tokenizer}: it is not the tokenizer of this text encoder")
    return tokenizer
