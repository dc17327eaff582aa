"""Eight clients with eight different LoRAs, against none: `python -m benchmarks.loras`."""

import argparse
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import peers, weights
from devices import host
from pipelines.models.denoisers import UNet
from pipelines.weights.state_dict import build_empty

CLIENTS, RANK = 8, 32


def write_loras(folder: Path) -> None:
    """On every attention and feed-forward layer of SD 1.5's UNet."""
    layers = build_empty(lambda: UNet.build(weights.FULL_SIZE["sd1"].unet)).state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    for client in range(CLIENTS):
        generator, tensors = torch.Generator().manual_seed(client), dict[str, torch.Tensor]()
        for name, weight in layers.items():
            if found := re.fullmatch(r"(.*\.(attn\d|ff)\..*)\.weight", name):
                layer, (outputs, inputs) = f"lora_unet_{found[1].replace('.', '_')}", weight.shape
                down = torch.randn(RANK, inputs, generator=generator) / inputs**0.5
                up = torch.randn(outputs, RANK, generator=generator) / 20
                tensors |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
        save_file({k: v.half() for k, v in tensors.items()}, folder / f"style{client}.safetensors")


def _round(draw: peers.Draw, order: peers.Order, styled: bool) -> float:
    tags = [f" <lora:style{i}:0.8>" * styled for i in range(CLIENTS)]
    orders = [replace(order, prompt=f"{order.prompt} {i}{tag}") for i, tag in enumerate(tags)]
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(draw, orders))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.thread_quota())
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"))
    args = parser.parse_args()
    model, folder = weights.full_size_file("sd1", args.work), args.work / "loras"
    write_loras(folder)
    order = peers.Order(width=args.size, height=args.size, steps=args.steps)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with peers.latentd(args.threads, f"--model={model}", f"--lora-dir={folder}") as draw:
        draw(replace(order, steps=1))  # a server's first picture pays for its set-up
        for _ in range(args.rounds):
            for styled, taken in seconds.items():
                taken.append(_round(draw, order, styled))
                print(f"{'with' if styled else 'without'} LoRAs: {taken[-1]:.1f} s", flush=True)
    plain, styled_seconds = map(statistics.median, seconds.values())
    print(f"\nSD 1.5, {args.size}x{args.size}, {args.steps} steps, median of {args.rounds}")
    print(f"With LoRAs, {CLIENTS} clients keep {plain / styled_seconds:.1%} of their throughput.")


if __name__ == "__main__":
    main()
