"""The peers that are Python libraries: a `diffusers` pipeline, as it is or run by OpenVINO."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from benchmarks import flux_weights, reference, weights
from benchmarks.peers import Request, Result
from pipelines.weights.state_dict import build_empty

_pipeline: Any = None  # each pipeline is loaded in a child process of its own


def eager(family: str, device: str) -> Any:
    """Return diffusers' pipeline for a UNet family, with random weights."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    networks = weights.build(weights.FULL_SIZE[family], dtype)
    if family == "sdxl" and device != "cpu":
        networks["vae"].register_to_config(force_upcast=False)  # as with the usual fp16 VAE
    scheduler = diffusers.EulerDiscreteScheduler(
        **reference.BETAS, use_karras_sigmas=True, steps_offset=1
    )
    return reference.pipeline(family, networks, scheduler).to(device)


def eager_flux(tokenizer: Path, device: str) -> Any:
    """Return diffusers' pipeline for FLUX.1 dev, with random weights."""
    networks = {
        name: weights.randomize(build_empty(build), name, torch.bfloat16, device).to(device)
        for name, build in flux_weights.builders(dev=True).items()
    }
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        tokenizer=reference.ClipTokenizer(reference.END_TOKEN),
        tokenizer_2=transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(tokenizer), pad_token="<pad>"
        ),
        **networks,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class _MethodAsForward(nn.Module):
    """Makes a network's method the `forward` of a module, which is what OpenVINO converts."""

    def __init__(self, network: nn.Module, method: str) -> None:
        super().__init__()
        self.network = network
        self.method = method

    def forward(self, *inputs: Tensor) -> Any:
        return getattr(self.network, self.method)(*inputs, return_dict=False)[0]


def _compile_for_openvino(
    module: nn.Module, input_shapes: list[tuple[int, ...]], cache_path: Path
) -> Callable[..., tuple[Tensor]]:
    """Return a function that runs the module in OpenVINO, and free the module's own weights."""
    import openvino

    if not cache_path.exists():
        example = tuple(torch.ones(shape) for shape in input_shapes)
        with torch.no_grad():
            model = openvino.convert_model(module, example_input=example, input=input_shapes)
        openvino.save_model(model, cache_path)
    for parameter in module.parameters():
        parameter.data = torch.empty(0)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(cache_path, "CPU", settings)

    def run(*inputs: Tensor) -> tuple[Tensor]:
        outputs = compiled([tensor.numpy() for tensor in inputs])
        return (torch.from_numpy(outputs[0]),)

    return run


def openvino(work: Path) -> Any:
    """Return a pipeline for SD 1.5 at 512x512, whose UNet and VAE decoder run in OpenVINO."""
    pipeline = eager("sd1", "cpu")
    unet = _compile_for_openvino(
        _MethodAsForward(pipeline.unet, "forward"),
        input_shapes=[(2, 4, 64, 64), (1,), (2, 77, 768)],
        cache_path=work / "openvino-unet.xml",
    )
    decoder = _compile_for_openvino(
        _MethodAsForward(pipeline.vae, "decode"),
        input_shapes=[(1, 4, 64, 64)],
        cache_path=work / "openvino-vae.xml",
    )

    def run_unet(latents: Tensor, timestep: Tensor, encoder_hidden_states: Tensor, **_: Any) -> Any:
        return unet(latents, timestep.float()[None], encoder_hidden_states)

    pipeline.unet.forward = run_unet
    pipeline.vae.decode = lambda latents, **_: decoder(latents)
    return pipeline


PIPELINES: dict[str, Callable[..., Any]] = {
    "eager": eager,
    "eager_flux": eager_flux,
    "openvino": openvino,
}


def load(name: str, threads: int, *arguments: Any) -> None:
    """Build the pipeline that `generate` then runs."""
    global _pipeline
    torch.set_num_threads(threads)
    _pipeline = PIPELINES[name](*arguments)


def generate(request: Request) -> Result:
    """Run the loaded pipeline. It keeps its own sampler and schedule, and takes CPU noise."""
    started = time.perf_counter()
    step_ends = []

    def on_step_end(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> Any:
        step_ends.append(time.perf_counter())
        return tensors

    options: dict[str, Any] = {}
    if hasattr(_pipeline, "unet"):
        shape = (1, 4, request.height // 8, request.width // 8)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(request.seed))
        options = {
            "latents": noise.to(_pipeline.unet.dtype),
            "guidance_scale": request.cfg_scale,
            "negative_prompt": request.negative_prompt,
        }
    [image] = _pipeline(
        request.prompt,
        width=request.width,
        height=request.height,
        num_inference_steps=request.steps,
        callback_on_step_end=on_step_end,
        **options,
    ).images
    seconds_per_step = (step_ends[-1] - step_ends[0]) / max(1, len(step_ends) - 1)
    return Result(image, time.perf_counter() - started, seconds_per_step)
