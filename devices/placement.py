"""Turns a module into a tuned callable on one device, or on several."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from devices.compile.compiler import CompiledModule
from devices.compile.cuda_graphs import CudaGraphCapturer, CudaGraphRunner
from devices.device import KernelOptions, Residency
from devices.layers.lora import LoraManager
from devices.layers.modules import LayerConfig, MemoryBudget, replace_layers, stored_bytes
from devices.memory.offload import BlockOffloader
from devices.memory.split import DeviceTransfer, TransferHooks, partition_blocks
from devices.precision import DTYPES
from devices.runner import ModelRunner
from devices.runtime import Runtime


@dataclass(frozen=True)
class DeviceAssignment:
    """A device's part in a module."""

    runtime: Runtime
    residency: Residency = "device"
    kept: int = 0  # bytes that stay on the device although their home is elsewhere
    share: float = 1.0  # of the weights
    switches: KernelOptions = KernelOptions()
    room: int | None = None  # bytes for activations, where running out cannot be caught
    roomy: bool = False  # two networks' activations fit at once


@dataclass(frozen=True)
class BlockStack:
    """A network, and those of its children that may sit on other devices, in running order."""

    network: nn.Module
    blocks: Sequence[nn.Module]
    mixing: Callable[[], bool] = bool  # whether it computes between its blocks in this pass


def _guests_blocks(
    module: nn.Module, stack: BlockStack, sites: Sequence[DeviceAssignment]
) -> list[nn.ModuleList]:
    if len(sites) > len(stack.blocks):
        raise ValueError(
            f"its {len(stack.blocks)} blocks cannot be split over {len(sites)} devices"
        )
    sizes = [stored_bytes(block) for block in stack.blocks]
    runs = partition_blocks(
        sizes, stored_bytes(module) - sum(sizes), [site.share for site in sites]
    )
    return [nn.ModuleList(stack.blocks[run.start : run.stop]) for run in runs[1:]]


def place(
    module: nn.Module,
    sites: Sequence[DeviceAssignment],
    *,
    stack: BlockStack | None = None,
    overflows_fp16: bool = False,
    compact: bool = False,
    passing: bool = False,
    repeated: bool = False,
    regions: Sequence[nn.Module] = (),
    side_stream: bool = False,
    exact_inputs: Collection[str] = (),
    progress: Callable[[int], object] = lambda _: None,
) -> ModelRunner:
    """Take over a module that returns a tuple of tensors. Several sites need its `stack`.

    `wide_range` says that it overflows fp16, `compact` that its weights must not grow, `passing`
    that it may be dropped, `repeated` that a graph can hold it and it is called many times with
    one shape, and `aside` that it may run beside another. `regions` are the blocks to compile,
    and `exact_inputs` names the inputs that must stay fp32.
    """
    runtimes = [site.runtime for site in sites]
    dtypes = {each.policy.wide_range if overflows_fp16 else each.policy.usual for each in runtimes}
    dtype, switches = dtypes.pop() if len(dtypes) == 1 else torch.float32, sites[0].switches
    dtype = DTYPES.get(switches.dtype, dtype)
    guests = _guests_blocks(module, stack, sites) if stack and len(sites) > 1 else []
    away = {block for blocks in guests for block in blocks}
    after_pass, kernels_of = [], dict[nn.Module, LayerConfig]()
    for site, part in zip(sites, [module.eval(), *guests], strict=True):
        runtime, leave = site.runtime, away if part is module else ()
        backend, device = runtime.backend, runtime.device
        with backend.current(device), torch.no_grad():
            kernels = runtime.kernels_for(
                dtype, site.residency, compact or len(sites) > 1, switches.conv_direct
            )
            if passing and kernels.winograd:  # it would never give its share back
                kernels = replace(kernels, winograd=MemoryBudget(0))
            kernels_of |= dict.fromkeys(
                replace_layers(part, kernels, progress, leave).modules(), kernels
            )
            if site.residency != "device":
                runtime.droppable.add(streamer := BlockOffloader(part, runtime, site.kept, leave))
                after_pass.append(streamer.end_pass)
    if stack and guests:
        residency, *ports = (
            DeviceTransfer(runtime.move, runtime.backend.download) for runtime in runtimes
        )
        placements = {b: port for blocks, port in zip(guests, ports, strict=True) for b in blocks}
        after_pass.append(
            TransferHooks(stack.network, residency, placements, stack.mixing).end_pass
        )
    compiled = graph_runner = None
    if regions and not after_pass and runtimes[0].uses("compile"):
        compiled = CompiledModule(module, regions, runtimes[0].compiler)
    if repeated and not after_pass and runtimes[0].uses("cuda_graphs"):
        graph_runner = CudaGraphRunner(
            compiled or module, CudaGraphCapturer, partial(runtimes[0].turn_off, "cuda_graphs")
        )
        runtimes[0].droppable.add(graph_runner)
    # A network that runs once a picture gains nothing from merging.
    mode = runtimes[0].lora_mode if stack else "runtime"
    adapter = LoraManager(kernels_of, mode, sum(runtime.spare for runtime in runtimes))
    for runtime in runtimes:
        runtime.droppable.add(adapter)
    return ModelRunner(
        module,
        runtimes,
        dtype,
        exact_inputs,
        compiled,
        graph_runner,
        adapter,
        after_pass,
        switches.flash_attention,
        kernels_of[module].convolution,
        side_stream and sites[0].roomy and not after_pass and runtimes[0].uses("side_stream"),
    )
