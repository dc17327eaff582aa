"""Reads textual inversions, from files of their own or from the LoRAs that carry them."""

import re
from collections import defaultdict
from dataclasses import replace

from torch import Tensor

from devices.quant.tensor import to_dense
from pipelines.configs import aux_configs
from pipelines.errors import AdapterError
from pipelines.formats.index import CheckpointIndex, TensorInfo
from pipelines.lora.entries import BUNDLED_EMBEDDINGS
from pipelines.specs.model import ModelSpec
from pipelines.warning_log import warn
from pipelines.weights.tensor_reader import CopyingReader

_BUNDLED_NAME = re.compile(r"(?P<word>.+?)\.(?P<tensor>(string_to_param\.)?[^.]+)")


def load_embedding(header: CheckpointIndex, model: ModelSpec) -> list[Tensor]:
    """Return a textual inversion's table of vectors for each of the model's CLIPs."""
    tables = []
    for stored in aux_configs.embedding(header, model):
        vectors = to_dense(CopyingReader().read(stored))
        tables.append(vectors.reshape(-1, stored.shape[-1]).float())
    return tables


def load_bundled_embeddings(header: CheckpointIndex, model: ModelSpec) -> dict[str, list[Tensor]]:
    """Return the textual inversions in a LoRA by their lower-case words, and warn of the rest."""
    by_word: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, stored in header.under(BUNDLED_EMBEDDINGS).tensors.items():
        match = _BUNDLED_NAME.fullmatch(name)
        word, tensor = match.group("word", "tensor") if match else (name, "")
        by_word[word.lower()][tensor] = stored
    embeddings = {}
    for word, tensors in by_word.items():
        try:
            if not model.supports("embeddings"):
                raise AdapterError(f"{model.family.label} takes no embeddings")
            if not word.strip():
                raise AdapterError("it has no name")
            embeddings[word] = load_embedding(replace(header, tensors=tensors), model)
        except AdapterError as error:
            warn(f"its embedding {word!r} is skipped, and that word is plain text: {error}")
            continue
        if len(tensors) > len(embeddings[word]):
            warn(f"of its embedding {word!r}, only the input vectors for CLIP are used")
    return embeddings
