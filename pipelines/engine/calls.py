"""What a job asks of the engine, and how several such calls become one forward pass."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from devices.errors import OutOfMemoryError
from devices.layers.lora import LoraPatches
from pipelines.errors import NotFiniteError

Outputs = tuple[Tensor, ...]
T = TypeVar("T")

# Texts up to this long are padded and masked to share a pass. Longer ones would slow the others.
SHARED_TEXT_TOKENS = 4 * 77


@dataclass(frozen=True, eq=False)
class Stage:
    """A network on a device."""

    name: str
    device: str
    run: Callable[..., Outputs]
    masks_text: bool = True  # it takes a `context_mask`
    most_values: int | None = None  # in a pass's latents or tile, where memory cannot be tried
    side_stream: bool = False  # it runs beside the other networks of its device

    @property
    def stream(self) -> str:
        """Calls in one lane take turns."""
        return f"{self.device} aside" if self.side_stream else self.device


@dataclass(frozen=True)
class ForwardCall:
    """One row: each tensor has a batch of one. `share` is the part of a full pass that it takes."""

    stage: Stage
    inputs: dict[str, Any]
    batch_cost: float = 1.0
    patches: LoraPatches = ()

    @property
    def size(self) -> int:
        """Of the input that its time and memory grow with."""
        tensors = [self.inputs[name] for name in ("latent", "tile") if name in self.inputs]
        return sum(
            each.numel() for each in tensors or self.inputs.values() if isinstance(each, Tensor)
        )

    @cached_property
    def key(self) -> Hashable:
        """Calls with equal keys can run together."""
        shapes = {k: v.shape if isinstance(v, Tensor) else v for k, v in self.inputs.items()}
        if "context" in shapes and self.stage.masks_text:
            shapes["context"] = max(shapes["context"][1], SHARED_TEXT_TOKENS)
        alone = any(patch.alone for patch, _ in self.patches)
        return self.stage, self.patches if alone else (), *shapes.items()


# A job yields calls and is sent their outputs. Yielding none moves it off the device's thread,
# which it does before slow work on the host.
Work = Generator[list[ForwardCall], list[Outputs], T]


def run_batch(calls: Sequence[ForwardCall]) -> list[Outputs]:
    stage, inputs = calls[0].stage, dict[str, Any]()
    if stage.most_values is not None and sum(call.size for call in calls) > stage.most_values:
        raise OutOfMemoryError(f"{stage.name} would not fit in the memory of {stage.device}")
    if any(call.patches for call in calls):
        inputs["patches"] = [call.patches for call in calls]
    for name, first in calls[0].inputs.items():
        values = [call.inputs[name] for call in calls]
        if name == "context" and len({value.shape for value in values}) > 1:
            inputs[name] = pad_sequence([value[0] for value in values], batch_first=True)
            present = [torch.ones(value.shape[1]) for value in values]
            inputs["context_mask"] = pad_sequence(present, batch_first=True)
        else:
            inputs[name] = torch.cat(values) if isinstance(first, Tensor) else first
    outputs = stage.run(**inputs)
    return list(zip(*(output.split(1) for output in outputs), strict=True))


def run_alone(work: Work[T]) -> T:
    """Drive one job on this thread, without an engine."""
    try:
        calls = next(work)
        while True:
            batches = (list(alike) for _, alike in groupby(calls, lambda call: call.key))
            calls = work.send([output for batch in batches for output in run_batch(batch)])
    except StopIteration as end:
        result: T = end.value
        return result


def require_finite(tensor: Tensor, stage: Stage) -> Tensor:
    if not tensor.isfinite().all():
        raise NotFiniteError(
            f"{stage.name} on {stage.device} produced NaN or infinite values: the model's weights "
            "are damaged, or it overflows at this precision (try --precision fp32)"
        )
    return tensor
