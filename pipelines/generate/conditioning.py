"""A drawing's prompts as the denoiser's inputs, with its LoRAs, embeddings and PhotoMaker."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from PIL import Image, ImageOps

from devices.layers.lora import LoraPatches
from pipelines.engine.calls import ForwardCall, Work, require_finite
from pipelines.families.base import Inputs, family_model
from pipelines.generate.denoising import guidance_input
from pipelines.loading.aux_models import PhotoMaker
from pipelines.loading.pipeline import Pipeline
from pipelines.media.images import to_tensor
from pipelines.models.vision import normalize_pixels
from pipelines.tasks import ImageTask, PhotoMakerInput
from pipelines.text import prompts
from pipelines.text.encoder import TextEncoder

_PHOTOS_PER_PASS = 8


@dataclass(frozen=True)
class Conditioning:
    rows: list[Inputs]  # the prompt's inputs, then the negative prompt's if guidance is on
    patches: LoraPatches  # the denoiser's
    personal: Inputs | None = None  # the prompt's, with PhotoMaker's identity in them


class PromptEncoder:
    """Making one loads the files that the task names, so it belongs on a host thread."""

    def __init__(self, pipeline: Pipeline, task: ImageTask) -> None:
        self.task, self.model, aux_models = task, pipeline.model, pipeline.aux_models
        self.maker = task.identity and aux_models.photomakers.get(task.identity.file)
        adapters = [
            (aux_models.loras.get(each.file), each.weight, each.text_weight) for each in task.loras
        ]
        adapters += [(self.maker.lora, 1.0, 1.0)] if self.maker else []
        self.patches: dict[str, LoraPatches] = defaultdict(tuple)
        for adapter, weight, text_weight in adapters:
            for component, patch in adapter.patches.items():
                if strength := weight if component == "diffusion" else text_weight:
                    self.patches[component] += ((patch, strength),)
        vectors = [aux_models.embeddings.get(file) for _, file in task.embeddings]
        counts = [len(each[0]) for each in vectors]
        words = prompts.learnt_words([word for word, _ in task.embeddings], counts)
        self.encoders = []
        for index, encoder in enumerate(pipeline.text_encoders):
            if vectors and encoder.spec.kind == "clip":
                table = torch.cat([each[index] for each in vectors])
                encoder = replace(encoder, words=words, vectors=table)
            self.encoders.append(replace(encoder, patches=self.patches[encoder.stage.name]))

    def _inputs(self, encoders: list[TextEncoder], text: str, negative: bool) -> Work[Inputs]:
        task, family = self.task, self.model.family
        code, clip_skip = family_model(family.name), max(task.clip_skip, family.clip_skip)
        inputs = yield from code.condition(encoders, text, clip_skip, negative)
        if task.guidance is not None:
            inputs["guidance"] = guidance_input(task.guidance, self.model.guidance_width)
        return inputs

    def _personal(self, maker: PhotoMaker, identity: PhotoMakerInput) -> Work[Inputs]:
        """The word before the trigger comes once per photo, and each is fused with its photo."""
        words = self.encoders[0].words | prompts.marked_word(self.task.prompt, len(identity.photos))
        encoders = [replace(encoder, words=words) for encoder in self.encoders]
        inputs = yield from self._inputs(encoders, self.task.prompt, False)
        places, calls = prompts.marked_places(prompts.chunks(self.task.prompt, words)), []
        yield []
        for photo, place in zip(identity.photos, places, strict=True):
            square = ImageOps.fit(
                Image.fromarray(photo), (maker.side,) * 2, Image.Resampling.BICUBIC
            )
            seen = {
                "pixels": normalize_pixels(to_tensor(square)),
                "word": inputs["context"][:, place],
            }
            calls.append(ForwardCall(maker.stage, seen, 1 / _PHOTOS_PER_PASS))
        states = torch.cat([output[0] for output in (yield calls)])
        inputs["context"][0, places] = require_finite(states, maker.stage)
        return inputs

    def read(self) -> Work[Conditioning]:
        task, personal, prompt = self.task, None, self.task.prompt
        if self.maker and task.identity:
            personal = yield from self._personal(self.maker, task.identity)
            prompt = prompts.without_trigger(prompt)
        rows = [(yield from self._inputs(self.encoders, prompt, False))]
        if task.cfg_scale != 1:
            rows.append((yield from self._inputs(self.encoders, task.negative_prompt, True)))
        return Conditioning(rows, self.patches["diffusion"], personal)
