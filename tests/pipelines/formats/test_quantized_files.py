"""GGUF and fp8 files give the same images as their decoded weights, and stay their size."""

import gc
from dataclasses import replace
from unittest.mock import patch

import gguf
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.reference import psnr
from devices.quant.methods import ggml
from devices.quant.tensor import to_dense
from pipelines.checkpoints.identify import UNET, identify
from pipelines.errors import ModelError
from pipelines.formats.reader import read_header
from pipelines.weights.tensor_reader import TensorReader
from tests.support import tiny, tiny_dits
from tests.support.fake_backend import HELD
from tests.support.generation import SAME, generate_pixels, load, task
from tests.support.ggufs import llama_cpp_names, write_gguf

QUICK = task(steps=2, cfg_scale=1)


def saved(tensors, path):
    save_file(tensors, path)
    return path


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *ggml.METHODS])
def test_a_file_reads_exactly_as_the_gguf_package_reads_it(kind, tmp_path):
    tensors = {
        "matrix": torch.randn(6, 512),
        "reshaped": torch.randn(16, 16, 3, 3),
        "bias": torch.randn(7),
    }
    decoded_tensors = write_gguf(tmp_path / "a.GGUF", tensors, kind)
    header = read_header(tmp_path / "a.GGUF")
    assert header["matrix"].dtype == header["reshaped"].dtype == kind
    for name, stored in header.tensors.items():
        assert torch.equal(to_dense(TensorReader().read(stored)).float(), decoded_tensors[name])


@pytest.mark.parametrize(
    ("name", "kind", "maker"),
    [
        ("flux_schnell", "Q4_0", "sd.cpp"),
        ("chroma", "Q4_K", "comfy"),
        ("sd35", "Q5_1", "sd.cpp"),
        ("pixart", "Q4_1", "comfy"),
        ("qwen_image", "Q2_K", "sd.cpp"),
        ("z_image", "IQ4_NL", "sd.cpp"),
    ],
)
@pytest.mark.slow
def test_every_part_of_every_family_from_gguf(dits, name, kind, maker, tmp_path):
    quantized = {}
    decoded = {}
    for slot, tensors in tiny_dits.part_tensors(name).items():
        quantized[slot] = tmp_path / f"{slot}.gguf"
        tensors = {k: v for k, v in tensors.items() if "visual" not in k}
        decoded[slot] = saved(write_gguf(quantized[slot], tensors, kind, maker), tmp_path / slot)
    images = [
        generate_pixels(load(dits.model(name, **files)), QUICK)
        for files in (quantized, decoded, {})
    ]
    assert psnr(images[0], images[1]) >= SAME > psnr(images[0], images[2])


@pytest.mark.parametrize("name", ["sd1", "sd2", "sdxl"])
def test_a_bare_unet_as_comfyui_gguf_reshapes_it(zoo, name, tmp_path):
    whole = tiny.tensors(name)
    unet = {k.removeprefix(UNET): v for k, v in whole.items() if k.startswith(UNET)}
    decoded_tensors = write_gguf(tmp_path / "unet.gguf", unet, "Q5_K")
    decoded = saved(whole | {UNET + k: v for k, v in decoded_tensors.items()}, tmp_path / "decoded")
    models = identify(zoo.file(name), diffusion_model=tmp_path / "unet.gguf"), identify(decoded)
    assert models[0].diffusion.header["input_blocks.1.0.in_layers.2.weight"].dtype == "Q5_K"
    assert psnr(*(generate_pixels(load(replace(m, prediction="v")), QUICK) for m in models)) >= SAME


@pytest.mark.parametrize(
    ("name", "slot", "architecture"),
    [
        ("chroma", "t5xxl", "T5ENCODER"),
        ("qwen_image", "llm", "QWEN2VL"),
        ("z_image", "llm", "QWEN3"),
    ],
)
def test_text_encoders_under_llama_cpps_names(dits, name, slot, architecture, tmp_path):
    tensors = {
        k.replace("language_model.", ""): v for k, v in tiny_dits.part_tensors(name)[slot].items()
    }
    write_gguf(tmp_path / "a.gguf", llama_cpp_names(tensors, gguf.MODEL_ARCH[architecture]), "F16")
    model = dits.model(name, **{slot: tmp_path / "a.gguf"})
    assert model.text_encoders[0].key_map.__name__.startswith("llama_cpp")
    assert (
        psnr(generate_pixels(load(model), QUICK), generate_pixels(dits.pipeline(name), QUICK))
        >= SAME
    )


def in_fp8(tensors, dtype, spelling):
    """Return tensors in fp8, and decoded again. `spelling` names the scales, if there are any."""
    stored = {"scaled_fp8": torch.zeros(0).to(dtype)} if spelling else {}
    decoded_tensors = {}
    for name, tensor in tensors.items():
        scale = torch.tensor(1.0)
        if spelling and tensor.ndim == 2 and name.endswith(".weight"):
            per_row = spelling == "weight_scale"
            scale = (tensor.abs().amax(1, True) if per_row else tensor.abs().max()).float() / 400
            layer = name.removesuffix("weight")
            stored |= {layer + spelling: scale, f"{layer}scale_input": torch.tensor(3.0)}
        stored[name] = (tensor / scale).to(dtype)
        decoded_tensors[name] = stored[name].float() * scale
    return stored, decoded_tensors


@pytest.mark.parametrize(
    ("dtype", "spelling"),
    [
        (torch.float8_e4m3fn, None),
        (torch.float8_e5m2, None),
        (torch.float8_e4m3fn, "scale_weight"),
        (torch.float8_e4m3fn, "weight_scale"),
    ],
)
@pytest.mark.parametrize("name", ["flux_schnell", "sd3"])
def test_fp8_plain_and_scaled(dits, name, dtype, spelling, tmp_path):
    files = [{}, {}]
    for slot in ("diffusion_model", "t5xxl"):
        for i, tensors in enumerate(in_fp8(tiny_dits.part_tensors(name)[slot], dtype, spelling)):
            files[i][slot] = saved(tensors, tmp_path / f"{slot}{i}")
    assert psnr(*(generate_pixels(load(dits.model(name, **each)), QUICK) for each in files)) >= SAME


def host_bytes(root):
    """Return the size of the tensors that an object can reach, counting shared bytes once."""
    seen = set()
    spans = set()
    pending = [root]
    while pending:
        if id(item := pending.pop()) not in seen and not isinstance(item, type):
            seen.add(id(item))
            if torch.is_tensor(item):
                spans.add((item.data_ptr(), item.nbytes))
            elif isinstance(item, torch.nn.Module) or not callable(item):
                pending += gc.get_referents(item) if type(item).__name__ != "module" else []
    return sum(size for _, size in spans)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("flux_schnell", "Q4_0"), ("qwen_image", "Q3_K"), ("sd1", "Q8_0"), ("sd1", "F16")],
)
@pytest.mark.slow
def test_resident_weights_are_at_most_a_tenth_larger_than_the_file(
    dits, zoo, fake_devices, name, kind, tmp_path
):
    path = tmp_path / "all.gguf"
    write_gguf(
        path, tiny.tensors(name) if name == "sd1" else tiny_dits.all_in_one(name), kind, "sd.cpp"
    )
    model = identify(path)
    if name != "sd1":
        model = model.with_tokenizer(dits.tokenizer(name))
    on_host = load(model)
    on_gpu = load(model, device=fake_devices[0])
    work = replace(QUICK, width=128, height=128)  # large enough for Winograd
    assert psnr(generate_pixels(on_host, work), generate_pixels(on_gpu, work)) >= SAME
    stages = (on_host.diffusion, on_host.vae_encode, on_host.vae_decode)
    modules = [stage.run.module for stage in (*stages, *(e.stage for e in on_host.text_encoders))]
    size = path.stat().st_size
    assert 0.5 * size < host_bytes(modules) <= 1.1 * size
    assert 0.5 * size < HELD["fake:0"] <= 1.1 * size


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a.weight.quant_state.bitsandbytes__nf4": torch.zeros(1)}, "bitsandbytes"),
        (
            {"a.weight": torch.zeros(4, 4, dtype=torch.int8), "a.weight_scale": torch.ones(1)},
            "int8",
        ),
        ({"a.weight": torch.zeros(4, 4), "a.weight_scale": torch.ones(2, 2)}, "scale per block"),
        ({"a.scale_weight": torch.ones(1)}, "'a.weight' is missing"),
    ],
)
def test_other_schemes_are_refused_by_name(tensors, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read_header(saved(tensors, tmp_path / "a"))


def test_a_model_in_a_type_that_latentd_cannot_write_loads(dits, tmp_path):
    def encode_with_gguf(values, kind):
        data = gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[kind])
        return torch.from_numpy(data).view(torch.uint8)

    with patch("tests.support.ggufs.encode", encode_with_gguf):
        decoded = write_gguf(tmp_path / "a", tiny_dits.part_tensors("chroma")["t5xxl"], "MXFP4")
    quantized, plain = (
        generate_pixels(load(dits.model("chroma", t5xxl=path)), task(steps=1, cfg_scale=1))
        for path in (tmp_path / "a", saved(decoded, tmp_path / "b"))
    )
    assert psnr(quantized, plain) >= SAME


def test_a_gguf_file_cut_anywhere_says_so(tmp_path):
    write_gguf(tmp_path / "a", {"w": torch.randn(4, 256)}, "Q4_0", fields=lambda w: w.add_name("x"))
    content = (tmp_path / "a").read_bytes()
    for length in (*range(4, 130, 3), len(content) - 1):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(ModelError, match=r"\A.*cut: truncated.*\Z"):
            read_header(tmp_path / "cut")
