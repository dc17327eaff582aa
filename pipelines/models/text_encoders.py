"""CLIP, T5 and Qwen."""

from typing import Any

import transformers
from torch import Tensor, nn

from pipelines.models.vision import build_vision
from pipelines.specs.family import EncoderSpec
from pipelines.specs.model import Config
from pipelines.text.prompts import END, START


def build_encoder(spec: EncoderSpec, config: Config) -> Any:
    if spec.kind == "clip":
        name = "CLIPTextModelWithProjection" if "projection_dim" in config else "CLIPTextModel"
        stated = transformers.CLIPTextConfig(**config, bos_token_id=START, eos_token_id=END)
        return getattr(transformers, name)(stated)
    if spec.kind == "vision":
        return build_vision(config)
    if spec.kind == "t5":
        return transformers.T5EncoderModel(transformers.T5Config(**config)).encoder
    rotation = {"rope_type": "default", "rope_theta": 1e6}
    name = spec.kind.capitalize()
    stated = getattr(transformers, f"{name}Config")(**config, rope_parameters=rotation)
    network = getattr(transformers, f"{name}Model")(stated)
    if spec.unused_layers:
        network.norm = nn.Identity()  # it belongs after the layers that are left out
    return network


class ClipEncoder(nn.Module):
    """Returns one layer's states, and the pooled vector."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, tokens: Tensor, layer: int, normalize: bool, vectors: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Negative tokens are replaced by the `vectors` in their places."""

        def replace_rows(table: nn.Module, inputs: object, rows: Tensor) -> Tensor:
            return rows if vectors is None else vectors.where(tokens[..., None] < 0, rows)

        with self.network.get_input_embeddings().register_forward_hook(replace_rows):
            output = self.network(input_ids=tokens.clamp(min=0), output_hidden_states=True)
        states = output.hidden_states[layer]
        if normalize:
            states = getattr(self.network, "text_model", self.network).final_layer_norm(states)
        return states, output.text_embeds if "text_embeds" in output else output.pooler_output


class SentenceEncoder(nn.Module):
    """Returns the last states of T5 or Qwen."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        output = self.network(input_ids=tokens, attention_mask=mask, use_cache=False)
        return (output.last_hidden_state,)
