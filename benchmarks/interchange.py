"""Each program draws with what the other has converted: `python -m benchmarks.interchange`."""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import peers, weights
from benchmarks.reference import psnr
from devices import host
from devices.quant.tensor import QuantizedTensor, to_dense
from pipelines.formats.reader import read_header
from pipelines.weights.tensor_reader import TensorReader

# stable-diffusion.cpp rounds a quantised layer's input to eight bits, so it agrees no better.
ENOUGH_DB = 35
_ORDER = peers.Order(width=64, height=64, steps=2, cfg_scale=2, scheduler="discrete")
_RULES = (
    "attn1=q2_K,attn2.to_q=q3_K,attn2.to_k=q5_K,attn2.to_v=q6_K,ff.net.0=iq4_nl,ff.net.2=iq4_xs"
)
CASES = [  # who converts, to what kind of file, and with which flags
    ("latentd", "gguf", ["--type", "q4_K", "--tensor-type-rules", _RULES]),
    ("sd.cpp", "gguf", ["--type", "q4_K", "--tensor-type-rules", _RULES]),
    ("latentd", "gguf", ["--type", "q8_0"]),
    ("sd.cpp", "gguf", ["--type", "q8_0", "--convert-name"]),
    ("latentd", "safetensors", ["--type", "f8_e4m3"]),
    ("sd.cpp", "safetensors", ["--type", "f32"]),
]


def quantisation_errors(original: Path, converted: Path) -> str:
    """The mean relative error of each type's matrices."""
    files, source, errors = TensorReader(), read_header(original), dict[str, list[float]]()
    for name, stored in read_header(converted).tensors.items():
        if name in source and len(stored.shape) == 2:
            values, exact = files.read(stored), to_dense(files.read(source[name])).float()
            if isinstance(values, QuantizedTensor):
                error = float((to_dense(values) - exact).norm() / exact.norm())
                errors.setdefault(stored.dtype, []).append(error)
    return ", ".join(f"{k} {math.fsum(v) / len(v):.4f}" for k, v in sorted(errors.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sd-cli", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    model, failures = weights.full_size_file("sd1", args.work), 0
    print("| Converter | Flags | Same picture, dB | Errors |\n|---|---|---|---|")
    for converter, suffix, flags in CASES:
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            path = Path(folder) / f"converted.{suffix}"
            command = [sys.executable, "-m", "server", "convert", model, path]
            if converter == "sd.cpp":
                command = [args.sd_cli, "--mode", "convert", "--model", model, "--output", path]
            subprocess.run([*map(str, command), *flags], check=True, capture_output=True)
            theirs = peers.sd_cpp(args.sd_cli, args.threads, "--model", str(path))(_ORDER)[0]
            with peers.latentd(args.threads, f"--model={path}", "--device=cpu") as ours:
                score = psnr(ours(_ORDER)[0], theirs)
            failures += score < ENOUGH_DB
            shown, errors = " ".join(flags).replace(_RULES, "..."), quantisation_errors(model, path)
            print(f"| {converter} | {suffix}, {shown} | {score:.1f} | {errors} |", flush=True)
    if failures:
        sys.exit(f"{failures} files draw differently in the two programs")


if __name__ == "__main__":
    main()
