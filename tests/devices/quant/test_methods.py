"""A new quantized format is one class and one line in the registry, as this toy one shows."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.reference import psnr
from devices.quant.method import QuantLayout, QuantMethod
from devices.quant.methods import QUANT_METHODS
from devices.quant.tensor import to_dense
from pipelines.convert.plan import plan_conversion
from pipelines.convert.writer import write
from pipelines.errors import ModelError
from pipelines.formats.reader import read_header
from pipelines.weights.tensor_reader import TensorReader
from tests.support import tiny_dits
from tests.support.generation import SAME, generate_pixels, load, task

GROUP = 8
MODEL = "flux_schnell"
QUICK = task(steps=2, cfg_scale=1)


class ToyMethod(QuantMethod):
    """Four-bit indices into a codebook, with a scale for each group and another for each row."""

    name = "TOY4"
    block_size = GROUP
    block_bytes = GROUP // 2
    row_tensors = ("group_scales",)

    def detect(self, layer):
        if layer.config.get("format") != "toy4":
            return None
        rows, row_bytes = layer.weight.shape
        return QuantLayout((rows, 2 * row_bytes), layer.row_scale(), ("group_scales", "codebook"))

    def prepare(self, aux, shape):
        return {name: tensor.float() for name, tensor in aux.items()}

    def dequantize(self, blocks, aux):
        indices = torch.cat([blocks & 15, blocks >> 4], dim=1).long()
        return aux["codebook"][indices] * aux["group_scales"].view(-1, 1)


@pytest.fixture
def toy(monkeypatch):
    method = ToyMethod()
    monkeypatch.setitem(QUANT_METHODS, method.name, method)
    return method


def quantize_layer(weight):
    """Return a layer's tensors in the toy format, and the weight that they stand for."""
    codebook = (torch.linspace(-1, 1, 16) ** 3).half()
    row_scale = weight.float().abs().amax(1, keepdim=True)
    groups = (weight / row_scale).unflatten(1, (-1, GROUP))
    group_scales = groups.abs().amax(2, keepdim=True).half()
    indices = (groups[..., None] / group_scales[..., None] - codebook).abs().argmin(3)
    low, high = indices.to(torch.uint8).chunk(2, dim=2)
    tensors = {
        "weight": (low | high << 4).flatten(1),
        "weight_scale": row_scale,
        "group_scales": group_scales.flatten(1),
        "codebook": codebook,
    }
    decoded = (codebook.float()[indices] * group_scales.float()).flatten(1) * row_scale
    return tensors, decoded


def write_toy_file(path, tensors, marker="tensor"):
    """Quantize each matrix, mark it in one of ComfyUI's two ways, and return the decoded values."""
    config = {"format": "toy4"}
    stored = dict(tensors)
    decoded = dict(tensors)
    layers = {}
    for name, tensor in tensors.items():
        if not name.endswith(".weight") or tensor.ndim != 2 or tensor.shape[1] % GROUP:
            continue
        layer = name.removesuffix(".weight")
        layer_tensors, decoded[name] = quantize_layer(tensor)
        if marker == "tensor":
            text = json.dumps(config).encode()
            layer_tensors["comfy_quant"] = torch.tensor(list(text), dtype=torch.uint8)
        else:
            layers[layer] = config
        stored |= {f"{layer}.{key}": value for key, value in layer_tensors.items()}
    save_file(stored, path, {"_quantization_metadata": json.dumps({"layers": layers})})
    return decoded


@pytest.fixture
def one_layer(tmp_path):
    """A file with one toy layer, and that layer's decoded weight."""
    path = tmp_path / "toy.safetensors"
    return path, write_toy_file(path, {"a.weight": torch.randn(12, 32)})["a.weight"]


def toy_and_decoded_models(dits, folder, marker):
    toy_files = {}
    decoded_files = {}
    for slot in ("diffusion_model", "t5xxl"):
        toy_files[slot] = folder / f"{slot}-toy.safetensors"
        decoded_files[slot] = folder / f"{slot}-decoded.safetensors"
        decoded = write_toy_file(toy_files[slot], tiny_dits.part_tensors(MODEL)[slot], marker)
        save_file(decoded, decoded_files[slot])
    return dits.model(MODEL, **toy_files), dits.model(MODEL, **decoded_files)


@pytest.mark.parametrize("marker", ["tensor", "metadata"])
def test_a_model_in_a_new_format_generates_what_its_decoded_weights_do(
    toy, dits, fake_devices, marker, tmp_path
):
    quantized, decoded = toy_and_decoded_models(dits, tmp_path, marker)
    assert quantized.compact
    assert quantized.diffusion.header.nbytes < decoded.diffusion.header.nbytes / 2
    expected = generate_pixels(load(decoded), QUICK)
    assert psnr(generate_pixels(load(quantized), QUICK), expected) >= SAME
    assert psnr(generate_pixels(load(quantized, device=fake_devices[0]), QUICK), expected) >= SAME
    assert psnr(generate_pixels(dits.pipeline(MODEL), QUICK), expected) < SAME


def test_a_formats_own_product_replaces_dequantizing(toy, dits, monkeypatch, tmp_path):
    calls = []

    def linear(x, blocks, scale, aux, bias):
        calls.append(x.shape)
        weight = ToyMethod().dequantize(blocks, aux).view(len(scale), -1) * scale[:, None]
        return torch.nn.functional.linear(x, weight, bias)

    monkeypatch.setattr(toy, "linear", linear)
    quantized, decoded = toy_and_decoded_models(dits, tmp_path, "tensor")
    assert (
        psnr(generate_pixels(load(quantized), QUICK), generate_pixels(load(decoded), QUICK)) >= SAME
    )
    assert calls


def test_row_tensors_follow_the_rows_and_the_others_are_shared(toy, one_layer):
    path, decoded = one_layer
    header = read_header(path)
    assert list(header.tensors) == ["a.weight"]
    weight = TensorReader().read(header["a.weight"])
    rows = torch.tensor([11, 0, 0, 5])
    assert torch.equal(to_dense(weight), decoded)
    assert torch.equal(to_dense(weight[3:7]), decoded[3:7])
    assert torch.equal(to_dense(weight.rolled(6)), decoded.roll(6, 0))
    assert torch.equal(to_dense(weight.gather(rows)), decoded[rows])


def test_a_new_format_can_be_converted_to_another(toy, one_layer, tmp_path):
    path, decoded = one_layer
    output = tmp_path / "wide.safetensors"
    write(plan_conversion(path, output, "F32", []), output)
    assert list(load_file(output)) == ["a.weight"]
    assert torch.equal(load_file(output)["a.weight"], decoded)


def test_without_its_line_in_the_registry_the_file_is_refused(one_layer):
    with pytest.raises(ModelError, match="is not supported"):
        read_header(one_layer[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a.codebook": None}, "'a.codebook' is missing"),
        ({"a.weight": torch.zeros(12, 16, dtype=torch.int16)}, "do not make a TOY4 weight"),
        ({"a.comfy_quant": torch.zeros(3, dtype=torch.uint8)}, "is not a JSON object"),
    ],
)
def test_a_damaged_layer_is_named(toy, one_layer, changes, message, tmp_path):
    tensors = load_file(one_layer[0]) | changes
    damaged = tmp_path / "damaged.safetensors"
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, damaged)
    with pytest.raises(ModelError, match=message):
        read_header(damaged)


def test_a_scale_under_both_its_names_is_applied_once(tmp_path):
    path = tmp_path / "fp8.safetensors"
    tensors = {
        "a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "a.scale_weight": torch.tensor(3.0),
        "a.weight_scale": torch.tensor(3.0),
    }
    save_file(tensors, path)
    [stored] = read_header(path).tensors.values()
    assert torch.equal(to_dense(TensorReader().read(stored)), torch.full((2, 2), 3.0))


def test_formats_are_detected_without_torch(tmp_path):
    path = tmp_path / "int8.safetensors"
    save_file({"a.weight": torch.zeros(2, 2, dtype=torch.int8)}, path)  # every format is asked
    script = (
        "import pathlib, sys; from pipelines.formats.reader import read_header; "
        "read_header(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
