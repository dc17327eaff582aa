"""Checks that latentd and stable-diffusion.cpp load each other's converted models.

Run it as `python -m benchmarks.interchange`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import peers, reports, weights
from benchmarks.reference import psnr
from devices import host
from devices.quant.tensor import QuantizedTensor, to_dense
from pipelines.formats.reader import read_header
from pipelines.weights.tensor_reader import TensorReader

# stable-diffusion.cpp rounds a quantized layer's input to eight bits, so it cannot agree better.
_SAME_IMAGE_DB = 35
_REQUEST = peers.Request(width=64, height=64, steps=2, cfg_scale=2, scheduler="discrete")
_RULES = (
    "attn1=q2_K,attn2.to_q=q3_K,attn2.to_k=q5_K,attn2.to_v=q6_K,ff.net.0=iq4_nl,ff.net.2=iq4_xs"
)
# The program that converts, the output's extension, and the flags.
CASES = [
    ("latentd", "gguf", ["--type", "q4_K", "--tensor-type-rules", _RULES]),
    ("sd.cpp", "gguf", ["--type", "q4_K", "--tensor-type-rules", _RULES]),
    ("latentd", "gguf", ["--type", "q8_0"]),
    ("sd.cpp", "gguf", ["--type", "q8_0", "--convert-name"]),
    ("latentd", "safetensors", ["--type", "f8_e4m3"]),
    ("sd.cpp", "safetensors", ["--type", "f32"]),
]


def _quantization_errors(original: Path, converted: Path) -> str:
    """Return the mean relative error of the quantized matrices, for each type."""
    reader = TensorReader()
    original_index = read_header(original)
    errors: dict[str, list[float]] = {}
    for name, info in read_header(converted).tensors.items():
        if name not in original_index or len(info.shape) != 2:
            continue
        values = reader.read(info)
        if isinstance(values, QuantizedTensor):
            exact = to_dense(reader.read(original_index[name])).float()
            error = (to_dense(values) - exact).norm() / exact.norm()
            errors.setdefault(info.dtype, []).append(float(error))
    return ", ".join(f"{dtype} {statistics.fmean(errors[dtype]):.4f}" for dtype in sorted(errors))


def _convert(converter: str, source: Path, output: Path, flags: list[str], sd_cli: Path) -> None:
    command: list[str | Path]
    if converter == "latentd":
        command = [sys.executable, "-m", "server", "convert", source, output]
    else:
        command = [sd_cli, "--mode", "convert", "--model", source, "--output", output]
    subprocess.run([*command, *flags], check=True, capture_output=True)


def _psnr_between_programs(model: Path, args: argparse.Namespace) -> float:
    theirs = peers.sd_cpp(args.sd_cli, args.threads, "--model", str(model))
    their_image = theirs(_REQUEST).image
    with peers.latentd(args.threads, f"--model={model}", "--device=cpu") as ours:
        return psnr(ours(_REQUEST).image, their_image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sd-cli", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    model = weights.full_size_file("sd1", args.work)
    failures = 0
    print(reports.table(("Converter", "Flags", "PSNR, dB", "Errors")))
    for converter, extension, flags in CASES:
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            converted = Path(folder) / f"converted.{extension}"
            _convert(converter, model, converted, flags, args.sd_cli)
            score = _psnr_between_programs(converted, args)
            errors = _quantization_errors(model, converted)
        if score < _SAME_IMAGE_DB:
            failures += 1
        short_flags = " ".join(flags).replace(_RULES, "...")
        cells = [converter, f"{extension}, {short_flags}", f"{score:.1f}", errors]
        print(reports.table_row(cells), flush=True)
    if failures:
        sys.exit(f"{failures} files give different images in the two programs")


if __name__ == "__main__":
    main()
