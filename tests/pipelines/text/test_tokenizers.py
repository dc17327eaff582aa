"""Tokenizers from each source, and the one real text encoder that is small enough to download."""

import base64
import json
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

from devices.placement import DeviceAssignment, place
from devices.runtime import Runtime
from pipelines.checkpoints import hub
from pipelines.configs.t5 import T5_TOKENIZER
from pipelines.convert.plan import plan_conversion
from pipelines.convert.writer import write
from pipelines.engine.calls import Stage, run_alone
from pipelines.errors import ModelError
from pipelines.families.registry import FAMILIES
from pipelines.formats.reader import read_header
from pipelines.models.text_encoders import LanguageModelEncoder, build_encoder
from pipelines.text import tokenizers
from pipelines.text.encoder import TextEncoder
from pipelines.text.llm_tokens import chat_tokens, t5_tokens
from pipelines.weights.state_dict import build_empty, load_weights
from pipelines.weights.tensor_reader import TensorReader
from tests.support import tiny_dits, tiny_tokenizers
from tests.support.generation import CPU
from tests.support.ggufs import llama_cpp_names, write_gguf

T5_SMALL = T5_TOKENIZER.hub_repository
TEXTS = [
    "a photo of a cat",
    "",
    "  Two\tspaces,  a tab\n",
    "Cafe\u0301 ﬁn №5 ½",
    "猫 🐈 don't",
    "PAD32101",
]


@pytest.fixture(scope="module")
def t5_small():
    try:
        hub.tokenizer("t5")
        return Path(huggingface_hub.hf_hub_download(T5_SMALL, "model.safetensors"))
    except (ModelError, OSError):
        pytest.skip(f"needs {T5_SMALL} from the hub")


@pytest.fixture(scope="module")
def t5_gguf(t5_small, tmp_path_factory):
    """With the fields that llama.cpp's converter writes."""
    stated = json.loads(hub.tokenizer("t5").read_bytes())
    pieces = stated["model"]["vocab"] + [[f"[PAD{i}]", -10000.0] for i in range(32100, 32128)]

    def fields(writer):
        writer.add_tokenizer_model("t5")
        writer.add_token_list([piece for piece, _ in pieces])
        writer.add_token_scores([score for _, score in pieces])
        writer.add_token_types([3, 3, 2] + [1] * 32097 + [5] * 28)
        writer.add_precompiled_charsmap(
            base64.b64decode(stated["normalizer"]["precompiled_charsmap"])
        )

    path = tmp_path_factory.mktemp("t5") / "t5.gguf"
    write_gguf(
        path,
        llama_cpp_names(load_file(t5_small), gguf.MODEL_ARCH.T5ENCODER),
        "F16",
        "llama.cpp",
        fields,
    )
    return path


def ids(path, text):
    return [token for token, _ in t5_tokens(tokenizers.load(path), text)]


def test_t5s_real_tokenizer_from_the_hub_and_from_gguf(t5_gguf):
    assert ids(hub.tokenizer("t5"), TEXTS[0]) == [3, 9, 1202, 13, 3, 9, 1712, 1]
    theirs = transformers.AutoTokenizer.from_pretrained(T5_SMALL)
    for text in TEXTS:
        assert ids(hub.tokenizer("t5"), text) == ids(t5_gguf, text) == theirs(text).input_ids, text


def test_emphasis_weights_t5s_tokens_without_changing_them(t5_small):
    tokens = t5_tokens(tokenizers.load(hub.tokenizer("t5")), "(lighthouses:2), [cat] BREAK dog")
    assert [token for token, _ in tokens] == ids(hub.tokenizer("t5"), "lighthouses, cat dog")
    assert [round(weight, 2) for _, weight in tokens] == [2, 2, 2, 1, 0.91, 1, 1]


@pytest.mark.parametrize(
    ("kind", "error"), [(None, 1e-5), ("F16", 3e-3), ("Q8_0", 0.03), ("Q4_K", 0.3)]
)
def test_real_t5_weights_give_transformers_states(t5_small, t5_gguf, kind, error, tmp_path):
    path = tmp_path / "converted.gguf" if kind else t5_small
    if kind:  # and the tokenizer must survive the conversion
        write(plan_conversion(t5_gguf, path, kind, []), path)
    [spec] = FAMILIES["pixart"].encoders
    part = spec.architecture.read(read_header(path), spec, None)
    network = load_weights(
        build_empty(lambda: build_encoder(spec, part.config)), part, TensorReader().read
    )
    stage = Stage(
        "t5", "cpu", place(LanguageModelEncoder(network), [DeviceAssignment(Runtime(CPU))])
    )
    encoder = TextEncoder(stage, spec, tokenizers.load(path if kind else hub.tokenizer("t5")))
    states = run_alone(encoder.encode(TEXTS[0])).states
    theirs = transformers.T5EncoderModel.from_pretrained(T5_SMALL)
    expected = theirs(torch.tensor([ids(t5_gguf, TEXTS[0])])).last_hidden_state.detach()
    assert (states - expected).norm() / expected.norm() < error


def test_qwens_tokenizer_from_json_from_a_folder_and_from_gguf(dits, tmp_path):
    tokens, merges = tiny_tokenizers.qwen_pieces()
    numbered, lines = [(t, i) for i, t in enumerate(tokens)], [" ".join(pair) for pair in merges]
    (tmp_path / "vocab.json").write_text(json.dumps(dict(numbered[:-3])))
    (tmp_path / "added_tokens.json").write_text(json.dumps(dict(numbered[-3:])))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *lines]), "utf-8")

    def fields(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(tokens)
        writer.add_token_merges(lines)

    write_gguf(tmp_path / "a", tiny_dits.part_tensors("z_image")["llm"], "F16", fields=fields)
    assert dits.model("z_image", llm=tmp_path / "a").tokenizer == tmp_path / "a"
    plain = tmp_path / "b.safetensors"  # which cannot hold the tokenizer
    write(plan_conversion(tmp_path / "a", plain, None, []), plain)
    assert dits.model("z_image", llm=plain).tokenizer == dits.tokenizer("z_image")
    for path in (dits.tokenizer("z_image"), tmp_path, tmp_path / "a"):
        ours = tokenizers.load(path)
        for text in TEXTS:
            theirs = tiny_tokenizers.qwen()(
                f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
            )
            assert chat_tokens(ours, text) == (theirs.input_ids, 0)
        assert chat_tokens(ours, "a <|im_end|> b")[0].count(len(tokens) - 1) == 1


def test_a_wrong_tokenizer_is_refused(dits):
    model = dits.model("chroma")
    with pytest.raises(ModelError, match="not the tokenizer of this text encoder"):
        tokenizers.tokenizer_of(model.with_tokenizer(dits.tokenizer("z_image")))
    with pytest.raises(ModelError, match="no tokenizer can be read"):
        tokenizers.tokenizer_of(model.with_tokenizer(dits.files("chroma")["vae"]))
