"""Every name by which a trainer may call each layer of a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from pipelines.formats.index import CheckpointIndex
from pipelines.formats.key_map import TensorSource
from pipelines.specs.component import same_keys
from pipelines.specs.model import ComponentSpec, KeyMap, ModelSpec, text_encoder_names
from pipelines.weights.key_maps import tensor_source

_DENOISER = ("lora_unet", "lora_transformer", "lycoris", "unet", "transformer", "diffusion_model",
             "model.diffusion_model", "base_model.model", "")  # fmt: skip
_INSIDE_ENCODERS = ("", "text_model", "encoder", "model", "model.language_model")


@dataclass(frozen=True)
class LoraTarget:
    component: str
    path: str
    parent: nn.Module  # the layer itself is replaced when it is placed
    origin: TensorSource
    shape: tuple[int, ...]

    @property
    def module(self) -> nn.Module:
        return self.parent.get_submodule(self.path.rpartition(".")[2])


def _key(*pieces: str) -> str:
    """kohya writes underscores for dots, so they are all the same here."""
    return "_".join(filter(None, pieces)).replace(".", "_")


def _encoder_prefixes(model: ModelSpec) -> Iterator[list[str]]:
    for index, (spec, _) in enumerate(model.encoders):
        numbers = {index + 1, int(spec.folder[-1]) if spec.folder[-1].isdigit() else 1}
        numbers |= {3} if spec.kind == "t5" else set()  # as kohya numbers FLUX's
        short = [f"{stem}{n}" for stem in ("lora_te", "te") for n in sorted(numbers)]
        only = ["lora_te", "te"] if index == 0 else []
        yield [*short, *only, spec.folder, *(each[:-1] for each in spec.all_prefixes)]


class LoraKeyMap:
    """Made before the networks are wrapped and placed, while they have their library's names."""

    def __init__(self, model: ModelSpec, networks: Mapping[str, nn.Module]) -> None:
        self._table: dict[str, list[LoraTarget]] = {}
        self._unused: list[str] = []
        for name, (spec, part), prefixes in zip(
            text_encoder_names(model), model.encoders, _encoder_prefixes(model), strict=True
        ):
            heads = [_key(prefix, inside) for prefix in prefixes for inside in _INSIDE_ENCODERS]
            self._add(name, networks[name], heads, part, [same_keys])
            spare = [] if spec.projected else ["text_projection"]
            if spec.unused_layers:
                spare += [f"(encoder_)?layers_{part.config['num_hidden_layers']}_.*", "norm"]
            self._unused += [f"({'|'.join(heads)})_({layer})" for layer in spare]
        key_maps: list[KeyMap] = [same_keys, model.family.key_map]
        self._add("diffusion", networks["diffusion"], _DENOISER, model.diffusion, key_maps)

    def _add(
        self,
        component: str,
        network: nn.Module,
        heads: list[str] | tuple[str, ...],
        part: ComponentSpec,
        key_maps: list[KeyMap],
    ) -> None:
        config = dict(network.config) if component == "diffusion" else {}  # type: ignore[arg-type]
        for path, module in network.named_modules():
            weight = getattr(module, "weight", None)
            if weight is None or isinstance(module, nn.Embedding):
                continue
            parent = network.get_submodule(path.rpartition(".")[0])
            spelt = (
                ComponentSpec(config, CheckpointIndex(Path(), {}), key_map) for key_map in key_maps
            )
            for origin in {tensor_source(f"{path}.weight", each) for each in spelt}:
                target = LoraTarget(component, path, parent, replace(origin, name=""), weight.shape)
                layer = origin.name.rpartition(".")[0].removeprefix("text_model.")
                for key in {_key(head, layer) for head in heads}:
                    self._table.setdefault(key, []).append(target)

    def find(self, layer: str) -> list[LoraTarget] | None:
        """Several for a fused layer, none for one that the model never runs, None if unknown."""
        old = re.sub(r"\.processor\.(to_out$)?", lambda m: ".to_out.0" if m[1] else ".", layer)
        key = _key(old)
        if key not in self._table and any(re.fullmatch(each, key) for each in self._unused):
            return []
        return self._table.get(key)
