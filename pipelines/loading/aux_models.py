"""What requests name beside the model. Each is loaded on first use, and kept while it is recent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import diffusers
from torch import Tensor, nn

from devices.errors import OutOfMemoryError
from devices.placement import DeviceAssignment
from devices.quant.tensor import to_dense
from pipelines.checkpoints.diffusers_folder import read_component
from pipelines.configs import aux_configs, controlnets
from pipelines.configs.upscalers import identify_upscaler
from pipelines.engine.calls import InputSpec, Stage
from pipelines.engine.remote import ComponentDevices, RemoteDevice
from pipelines.errors import attributed_to
from pipelines.formats.reader import read_header
from pipelines.loading.file_cache import FileCache
from pipelines.loading.stages import place_stage
from pipelines.lora.key_map import LoraKeyMap
from pipelines.lora.loader import LoadedLora, load_adapter
from pipelines.models import esrgan
from pipelines.models.controlnets import FluxControl, UNetControl
from pipelines.models.vaes import TinyDecoder
from pipelines.models.vision import IdentityEncoder
from pipelines.specs.model import ComponentSpec, Config, ModelSpec
from pipelines.tasks import CacheLimits, NamedFile
from pipelines.weights.state_dict import build_empty, load_weights
from pipelines.weights.tensor_reader import TensorReader

_EMBEDDINGS_KEPT, _DECODERS_KEPT = 256, 2


@dataclass(frozen=True)
class PlacedUpscaler:
    stage: Stage
    scale: int


@dataclass(frozen=True)
class ControlNet:
    stage: Stage
    config: Config


@dataclass(frozen=True)
class PhotoMaker:
    stage: Stage
    side: int  # of the photos that it takes
    lora: LoadedLora


class AuxModels:
    def __init__(
        self,
        model: ModelSpec,
        sites: ComponentDevices,
        targets: LoraKeyMap,
        unbatched: tuple[str, ...],
        caches: CacheLimits,
    ) -> None:
        self._model, self._sites = model, sites
        self._adapter = partial(load_adapter, targets=targets, unbatched=unbatched)
        self.loras = FileCache(self._lora, caches.lora_bytes, lambda loaded: loaded.nbytes)
        self.embeddings = FileCache(self._embedding, _EMBEDDINGS_KEPT)
        self.controlnets = FileCache(self._controlnet, caches.controlnets)
        self.decoders = FileCache(self._decoder, _DECODERS_KEPT)
        self.photomakers = FileCache(self._photomaker, 1)
        self._photomaker_loras = FileCache(self._photomaker_lora, 1)
        self.upscalers = FileCache(self._upscaler, _DECODERS_KEPT)

    def adapter(self, source: tuple[str, NamedFile]) -> LoadedLora:
        kind, file = source
        return self.loras.get(file) if kind == "lora" else self._photomaker_loras.get(file)

    @contextmanager
    def _room_on(self, site: DeviceAssignment) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if site.runtime.backend.is_out_of_memory(error):
                raise OutOfMemoryError(f"{site.runtime.device.name} ran out of memory") from None
            raise

    def _stage(
        self,
        name: str,
        component: str,
        file: NamedFile,
        part: ComponentSpec,
        build: Callable[[], nn.Module],
        wrap: Callable[[nn.Module], nn.Module],
        overflows_fp16: bool = False,
        inputs: InputSpec | None = None,
    ) -> Stage:
        if isinstance(sites := self._sites[component], RemoteDevice):
            return sites.remote_stage(name, inputs or InputSpec(), file)
        # A tiny decoder only borrows the VAE's device.
        site = sites[0] if name == component else replace(sites[0], residency="device")
        module = wrap(load_weights(build_empty(build), part, TensorReader().read))
        compact = part.header.compact or self._model.compact
        with self._room_on(site), site.runtime.lock:
            return place_stage(
                name, module, [site], overflows_fp16=overflows_fp16, compact=compact, evictable=True
            )

    def _lora(self, file: NamedFile) -> LoadedLora:
        with attributed_to("loras", file):
            return self._adapter(read_header(file.path), source=("lora", file))

    def _embedding(self, file: NamedFile) -> list[Tensor]:
        with attributed_to("prompt", file):
            found = aux_configs.embedding(read_header(file.path), self._model)
            vectors = [
                to_dense(TensorReader().read(each)).reshape(-1, each.shape[-1]) for each in found
            ]
            return [each.float().clone() for each in vectors]

    def _controlnet(self, file: NamedFile) -> ControlNet:
        family = self._model.family
        kind = UNetControl if family.unet else FluxControl
        with attributed_to("controlnets", file):
            part = controlnets.controlnet(*read_component(file.path), self._model)
            build = partial(kind.build, part.config)
            stage = self._stage(
                "controlnet", "controlnet", file, part, build, kind, family.overflows_fp16
            )
            return ControlNet(stage, part.config)

    def _decoder(self, file: NamedFile) -> Stage:
        with attributed_to("decoder", file):
            part = aux_configs.tiny_decoder(read_component(file.path)[0], self._model)

            def build() -> Any:
                return diffusers.AutoencoderTiny(**part.config).decoder

            return self._stage("tiny_decode", "vae", file, part, build, TinyDecoder)

    def _photomaker_lora(self, file: NamedFile) -> LoadedLora:
        with attributed_to("photomaker", file):
            found = aux_configs.photomaker(read_header(file.path), self._model)
            return self._adapter(found.lora, source=("photomaker", file))

    def _photomaker(self, file: NamedFile) -> PhotoMaker:
        with attributed_to("photomaker", file):
            found = aux_configs.photomaker(read_header(file.path), self._model)
            part, lora = found.encoder, self._photomaker_loras.get(file)
            build = partial(IdentityEncoder, **part.config)
            stage = self._stage("clip_vision", "clip_vision", file, part, build, lambda same: same)
            return PhotoMaker(stage, part.config["image_size"], lora)

    def _upscaler(self, file: NamedFile) -> PlacedUpscaler:
        with attributed_to("upscaler", file):
            found = identify_upscaler(file.path)
            build = partial(esrgan.ARCHITECTURES[found.architecture], **found.part.config)
            stage = self._stage("upscaler", "upscaler", file, found.part, build, lambda same: same)
            return PlacedUpscaler(stage, found.scale)
