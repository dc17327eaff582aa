"""The peers that are libraries: a `diffusers` pipeline, as it is or with OpenVINO's networks."""

import time
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from benchmarks import flux_weights, reference, weights
from benchmarks.peers import Drawn, Order
from pipelines.weights.state_dict import build_empty

_loaded: list[Any] = []  # this process's one pipeline


def eager(family: str, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else torch.float16
    built = weights.build(weights.FULL_SIZE[family], dtype)
    if family == "sdxl" and device != "cpu":
        built["vae"].register_to_config(force_upcast=False)  # as with the usual fp16 VAE
    scheduler = diffusers.EulerDiscreteScheduler(
        **reference.BETAS, use_karras_sigmas=True, steps_offset=1
    )
    return reference.pipeline(family, built, scheduler).to(device)


def eager_flux(tokenizer: Path, device: str) -> Any:
    built = {
        name: weights.randomise(build_empty(build), name, torch.bfloat16, device).to(device)
        for name, build in flux_weights.builders(dev=True).items()
    }
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        tokenizer=reference.ClipTokenizer(49407),
        tokenizer_2=transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(tokenizer), pad_token="<pad>"
        ),
        **built,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class _Method(nn.Module):
    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network, self.name = network, name

    def forward(self, *inputs: Tensor) -> Any:
        return getattr(self.network, self.name)(*inputs, return_dict=False)[0]


def _in_openvino(method: _Method, shapes: list[tuple[int, ...]], path: Path) -> Any:
    import openvino

    if not path.exists():
        example = tuple(map(torch.ones, shapes))
        with torch.no_grad():
            model = openvino.convert_model(method, example_input=example, input=shapes)
        openvino.save_model(model, path)
    for parameter in method.parameters():
        parameter.data = torch.empty(0)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda *inputs: (torch.from_numpy(compiled([each.numpy() for each in inputs])[0]),)


def openvino(work: Path) -> Any:
    """SD 1.5 at 512x512, with static shapes."""
    pipeline, latent = eager("sd1", "cpu"), (4, 64, 64)
    shapes: list[tuple[int, ...]] = [(2, *latent), (1,), (2, 77, 768)]
    unet = _in_openvino(_Method(pipeline.unet, "forward"), shapes, work / "openvino-unet.xml")
    vae = _in_openvino(_Method(pipeline.vae, "decode"), [(1, *latent)], work / "openvino-vae.xml")
    pipeline.unet.forward = lambda x, t, encoder_hidden_states, **_: unet(
        x, t.float()[None], encoder_hidden_states
    )
    pipeline.vae.decode = lambda x, **_: vae(x)
    return pipeline


def load(name: str, threads: int, *arguments: Any) -> None:
    torch.set_num_threads(threads)
    _loaded.append(globals()[name](*arguments))


def draw(order: Order) -> Drawn:
    """With Euler, the model's usual schedule and CPU noise."""
    [pipeline], ends, started = _loaded, list[float](), time.perf_counter()

    def stepped(*arguments: Any) -> Any:
        ends.append(time.perf_counter())
        return arguments[-1]

    more: dict[str, Any] = {}
    if hasattr(pipeline, "unet"):
        shape = 1, 4, order.height // 8, order.width // 8
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(order.seed))
        more = {"latents": noise.to(pipeline.unet.dtype), "guidance_scale": order.cfg_scale}
        more["negative_prompt"] = order.negative_prompt
    [picture] = pipeline(
        order.prompt,
        width=order.width,
        height=order.height,
        num_inference_steps=order.steps,
        callback_on_step_end=stepped,
        **more,
    ).images
    step = (ends[-1] - ends[0]) / max(1, len(ends) - 1)
    return Drawn(picture, time.perf_counter() - started, step)
