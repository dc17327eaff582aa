"""Refuses prompts and options that the model on offer cannot honour."""

from pipelines.errors import BadInputError
from pipelines.request.params import SkipLayerOptions, Txt2Img
from pipelines.sampling.names import SAMPLERS
from pipelines.specs.family import FlowSchedule
from pipelines.specs.model import ModelSpec
from pipelines.text import llm_tokens, prompts
from pipelines.text.tokenizers import tokenizer_of
from server.registry.served_model import ServedModel

_MAX_WEIGHT = 100


def check_prompt(field: str, prompt: str, served: ServedModel) -> None:
    model, most = served.model, served.settings.max_prompt_chunks
    literal = model.tokenizer_kind == "qwen"
    if not literal and not all(abs(each.weight) <= _MAX_WEIGHT for each in prompts.parse(prompt)):
        raise BadInputError(field, f"weights must be between -{_MAX_WEIGHT} and {_MAX_WEIGHT}")
    if model.family.encoders[0].kind == "clip" and (count := len(prompts.chunks(prompt))) > most:
        raise BadInputError(field, f"must be at most {most} chunks of 75 tokens, not {count}")
    if model.tokenizer_kind:
        count, most = len(tokenizer_of(model).encode(prompt).ids), llm_tokens.MAX_TOKENS
        if count > most:
            raise BadInputError(field, f"must be at most {most} tokens, not {count}")


def _check_slg(slg: SkipLayerOptions, model: ModelSpec) -> None:
    if not model.family.skips_layers:
        raise BadInputError("slg", f"is for SD3, not for {model.family.label}")
    if max(slg.layers) >= (layers := model.diffusion.config["num_layers"]):
        raise BadInputError("slg.layers", f"must be between 0 and {layers - 1}")
    if slg.start >= slg.end:
        raise BadInputError("slg.end", f"must be above the start, which is {slg.start}")


def check_options(request: Txt2Img, sampler: str, model: ModelSpec) -> None:
    family = model.family
    if family.video:
        raise BadInputError("model", f"is {family.label}, which only /img2vid can use")
    if request.guidance is not None and model.defaults.guidance is None:
        raise BadInputError("guidance", "is for models with distilled guidance; use cfg_scale")
    if request.eta is not None and SAMPLERS[sampler].eta is None:
        names = ", ".join(name for name, spec in SAMPLERS.items() if spec.eta is not None)
        raise BadInputError("eta", f"is only for the samplers {names}")
    if request.scheduler == "ays" and not family.ays:
        raise BadInputError("scheduler", f"ays has no table for {family.label}; any other works")
    if request.flow_shift is not None and not isinstance(family.noise, FlowSchedule):
        raise BadInputError("flow_shift", f"is for flow models, and {family.label} is not one")
    if request.slg and request.slg.scale:
        _check_slg(request.slg, model)
