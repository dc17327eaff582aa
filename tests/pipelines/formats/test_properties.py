"""Whatever a file holds, reading and identifying it gives a result or a `ModelError`.

Memory is measured. Time is not, but the exponential cases would never end.
"""

import json
import random
import struct
import tracemalloc
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import save_file

from pipelines.checkpoints import diffusers_folder, folder_configs, training
from pipelines.checkpoints.checkpoint import Checkpoint
from pipelines.checkpoints.describe import kind_of
from pipelines.checkpoints.extra_paths import extra_paths
from pipelines.checkpoints.identify import assemble, identify
from pipelines.errors import ModelError
from pipelines.formats.reader import read_header
from tests.support.ggufs import write_gguf

SEED = 12
CASES = 150
MAX_BYTES = 20 * 2**20
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 10**30, 0.5, float("nan"), "", "x", [], [0], [[]], {}]
ODD_BYTES = [b"\0", b"\xff", b"\xff\xff\xff\x7f", b"\xff" * 8, struct.pack("<Q", 2**31), bytes(8)]


@contextmanager
def bounded_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


def outcome(function, *arguments):
    """Return whether it gave a result. Any error but a `ModelError` of one line escapes."""
    try:
        function(*arguments)
    except ModelError as error:
        if "\n" in str(error):
            raise
        return False
    return True


def mutated_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content))
        new = rng.choice([*ODD_BYTES, rng.randbytes(1), rng.randbytes(1), b"r\0\0\0\x7f"])
        content[start : start + rng.choice([0, len(new), len(new)])] = new
    return bytes(content)


def write_sample(kind, path):
    tensors = {"a.weight": torch.ones(2, 32), "a.weight_scale": torch.ones(1), "b": torch.ones(2)}
    if kind == "safetensors":
        save_file(tensors, path, {"_quantization_metadata": '{"layers": {"a": {}}}'})
    elif kind == "gguf":
        del tensors["a.weight_scale"]
        write_gguf(path, tensors, "Q4_0", fields=lambda writer: writer.add_token_list(["a", "b"]))
    else:
        torch.save({"state_dict": tensors}, path, _use_new_zipfile_serialization=kind == "zip")
    return path.read_bytes()


def read_and_describe(path):
    header = read_header(path)
    for stored in header.tensors.values():
        assert all(type(side) is int and side >= 0 for side in stored.shape)
        assert stored.extent.offset >= 0 and stored.extent.size >= 0
        assert (
            not stored.extent.size
            or stored.extent.offset + stored.extent.size <= path.stat().st_size
        )
    kind_of(header)


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "zip", "legacy"])
def test_mutated_files(kind, tmp_path):
    rng = random.Random(SEED)
    path = tmp_path / "a"
    original = write_sample(kind, path)
    read_and_describe(path)
    outcomes = set()
    with bounded_memory():
        for _ in range(CASES):
            path.write_bytes(mutated_bytes(original, rng))
            outcomes.add(outcome(read_and_describe, path))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02Nr\xff\xff\xff\x03.",  # a far place in the memo
        b"\x80\x04\x8e" + struct.pack("<Q", 2**29),  # bytes that are not there
        b"\x80\x05\x96" + struct.pack("<Q", 2**29),
        b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60) + bytes(99),
    ],
)
def test_a_few_bytes_cannot_ask_for_much_memory(content, tmp_path):
    (tmp_path / "a").write_bytes(content)
    with bounded_memory():
        assert not outcome(read_header, tmp_path / "a")


def mutated_header(header, rng):
    tensors = dict(header.tensors)
    # Identification mostly reads the first layer of each kind.
    names = [name for name in tensors if not set(name) & set("3456789")]
    for name in rng.sample(names, rng.choice([1, 3, len(names) // 4])):
        stored = tensors.pop(name)
        match rng.randrange(4):
            case 0:
                shape = tuple(rng.choices([0, 1, 3, 64, 2**40], k=rng.randrange(4)))
                tensors[name] = replace(stored, shape=shape)
            case 1:
                tensors[name.replace(".0.", rng.choice([".999.", ".7.", ".", ".x."]), 1)] = stored
            case 2:
                tensors[rng.choice(["vae.", "te.", "edm_", "model.diffusion_model."]) + name] = (
                    stored
                )
    return replace(header, tensors=tensors)


def mutated_config(config, rng):
    changed = dict(config)
    for key in rng.sample(sorted(config), 2):
        changed[key] = rng.choice(ODD_VALUES)
        if rng.random() < 0.2:
            del changed[key]
    return changed


@pytest.mark.parametrize("name", ["sd1", "sdxl", "sd3", "flux", "pixart", "qwen_image", "z_image"])
def test_mutated_tensor_names_and_shapes(name, zoo, dits):
    rng = random.Random(SEED)
    paths = {"diffusion_model": zoo.file(name)} if name in ("sd1", "sdxl") else dits.files(name)
    files = {slot: Checkpoint.open(path) for slot, path in paths.items() if slot != "tokenizer"}
    for _ in range(CASES // 20):
        slot = rng.choice(sorted(files))
        header = mutated_header(files[slot].header, rng)
        mutated = files | {slot: replace(files[slot], header=header)}
        outcome(kind_of, header)
        outcome(assemble, mutated["diffusion_model"], mutated)
    assert outcome(assemble, files["diffusion_model"], files)


@pytest.mark.parametrize("name", ["sdxl", "flux", "z_image"])
def test_mutated_configs_of_a_folder(name, zoo, dits, monkeypatch):
    rng = random.Random(SEED)
    folder = zoo.folder(name) if name == "sdxl" else dits.folder(name)
    paths = sorted(folder.glob("*/config.json")) + sorted(folder.glob("scheduler/*.json"))
    originals = {path: json.loads(path.read_text()) for path in paths}
    configs = {}
    monkeypatch.setattr(folder_configs, "read_json", configs.get)
    monkeypatch.setattr(diffusers_folder, "read_header", cache(read_header))
    outcomes = set()
    for _ in range(CASES // 10):
        path = rng.choice(paths)
        configs |= originals | {path: mutated_config(originals[path], rng)}
        outcomes.add(outcome(identify, folder))
    assert outcomes == {True, False}


YAML = """\
model:
  params: &shared
    parameterization: "v"
    linear_start: 0.00085
    denoiser_config: {params: {scaling_config: {target: a.VScaling}}}
comfyui:
  <<: *shared
  base_path: ~/x
  loras: |
    one
    two
"""
_DOUBLING = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
YAML_BOMBS = ["a0: &a0 {x: 1}\n" + _DOUBLING, "[" * 60_000, "a: " + "9" * 60_000, "a" * 2**17]


def test_mutated_yaml(zoo, tmp_path):
    rng = random.Random(SEED)
    model = identify(zoo.file("sd1"))
    path = tmp_path / "a.yaml"
    pieces = [*'[]{}:&*!|-~\n\0"', "!!int ", "!!timestamp ", "2024-13-45", "~nobody", "\\0", ".nan"]
    texts = list(YAML_BOMBS)
    for _ in range(CASES // 3):
        start = rng.randrange(len(YAML))
        texts.append(YAML[:start] + rng.choice(pieces) + YAML[start + rng.randrange(4) :])
    found = set()
    for text in texts:
        path.write_text(text)
        with suppress(ModelError):
            found.add(training.with_config_beside(model, tmp_path / "a.ckpt").prediction)
        found.update(kind for kind, _ in extra_paths(path, text))
    assert {"v", None, "loras"} <= found
