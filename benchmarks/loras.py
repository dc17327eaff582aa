"""Times eight clients with a LoRA each, and with none: `python -m benchmarks.loras`."""

import argparse
import re
import statistics
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import peers, weights
from devices import host
from pipelines.models.denoisers import UNet
from pipelines.weights.state_dict import build_empty

_CLIENTS = 8
_RANK = 32
_TARGET_WEIGHT = re.compile(r"(.*\.(attn\d|ff)\..*)\.weight")


def _write_loras(folder: Path) -> None:
    """Write a LoRA for each client, on every attention and feed-forward layer of SD 1.5's UNet."""
    unet = build_empty(lambda: UNet.build(weights.FULL_SIZE["sd1"].unet))
    folder.mkdir(parents=True, exist_ok=True)
    for client in range(_CLIENTS):
        generator = torch.Generator().manual_seed(client)
        tensors = {}
        for name, weight in unet.state_dict().items():
            if match := _TARGET_WEIGHT.fullmatch(name):
                layer = f"lora_unet_{match[1].replace('.', '_')}"
                out_features, in_features = weight.shape
                down = torch.randn(_RANK, in_features, generator=generator) / in_features**0.5
                up = torch.randn(out_features, _RANK, generator=generator) / 20
                tensors[f"{layer}.lora_down.weight"] = down.half()
                tensors[f"{layer}.lora_up.weight"] = up.half()
        save_file(tensors, folder / f"style{client}.safetensors")


def _time_clients(generate: peers.Generate, request: peers.Request, *, with_loras: bool) -> float:
    requests = []
    for client in range(_CLIENTS):
        prompt = f"{request.prompt} {client}"
        if with_loras:
            prompt += f" <lora:style{client}:0.8>"
        requests.append(replace(request, prompt=prompt))
    seconds = peers.time_concurrently(generate, requests)
    print(f"{'with' if with_loras else 'without'} LoRAs: {seconds:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    model = weights.full_size_file("sd1", args.work)
    lora_folder = args.work / "loras"
    _write_loras(lora_folder)
    request = peers.Request(width=args.size, height=args.size, steps=args.steps)
    seconds_without = []
    seconds_with = []
    with peers.latentd(args.threads, f"--model={model}", f"--lora-dir={lora_folder}") as generate:
        generate(replace(request, steps=1))  # a warm-up
        for _ in range(args.rounds):
            seconds_without.append(_time_clients(generate, request, with_loras=False))
            seconds_with.append(_time_clients(generate, request, with_loras=True))
    kept = statistics.median(seconds_without) / statistics.median(seconds_with)
    print(f"\nSD 1.5, {args.size}x{args.size}, {args.steps} steps, median of {args.rounds}")
    print(f"With LoRAs, {_CLIENTS} clients keep {kept:.1%} of their throughput.")


if __name__ == "__main__":
    main()
