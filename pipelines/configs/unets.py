"""The UNet of latent diffusion, under its maker's or diffusers' names."""

from dataclasses import dataclass

from pipelines.configs.unet_keys import ldm_unet_keys
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec, Config, KeyMap, same_keys

HEAD_WIDTH = 64
_STATES_ALIVE = 40
_KINDS_BY_INPUTS = {
    5: "a depth-to-image model",
    7: "the x4 upscaler",
    8: "an editing model such as InstructPix2Pix",
}


@dataclass(frozen=True)
class UNetTraits:
    """What tells the UNets of different families apart."""

    size_conditioned: bool
    deepest_level_attends: bool
    linear_projection: bool
    text_width: int | None  # None where a folder's config is the better guide


@dataclass(frozen=True, kw_only=True)
class Landmarks:
    """The layers that tell a UNet's shape, under the names that a file uses."""

    key_map: KeyMap
    conv_in: str
    conv_out: str
    middle_resnet: str
    middle_attention: str
    size_embedder: str
    guidance_embedder: str
    layers_per_level: int
    levels: list[tuple[str, str]]  # each one's first convolution at its width, and first attention
    down_attentions: list[list[str]]  # where each layer of each level would have one
    up_attentions: list[list[str]]


def _ldm_landmarks(header: CheckpointIndex) -> Landmarks:
    blocks = header.count("input_blocks.")
    downsamplers = [
        index for index in range(blocks) if f"input_blocks.{index}.0.op.weight" in header
    ]
    starts = [0, *downsamplers]
    # Converters number a distilled UNet's blocks as if none had been removed.
    first_level = range(1, downsamplers[0] if downsamplers else blocks)
    layers = sum(header.has(f"input_blocks.{index}.") for index in first_level)
    return Landmarks(
        key_map=ldm_unet_keys,
        conv_in="input_blocks.0.0",
        conv_out="out.2",
        middle_resnet="middle_block.0",
        middle_attention="middle_block.1",
        size_embedder="label_emb.0.0",
        guidance_embedder="time_embed.0.cond_proj",
        layers_per_level=layers,
        levels=[
            (f"input_blocks.{start + 1}.0.out_layers.3", f"input_blocks.{start + 1}.1")
            for start in starts
        ],
        down_attentions=[
            [f"input_blocks.{start + 1 + layer}.1" for layer in range(layers)] for start in starts
        ],
        up_attentions=[
            [f"output_blocks.{start + layer}.1" for layer in range(layers + 1)] for start in starts
        ],
    )


def _diffusers_landmarks(header: CheckpointIndex) -> Landmarks:
    levels = range(max(1, header.count("down_blocks.")))
    layers = header.count("down_blocks.0.resnets.")
    if len(levels) * layers > len(header.tensors):
        raise ModelError(f"{header.path}: most layers of its UNet are missing")
    return Landmarks(
        key_map=same_keys,
        conv_in="conv_in",
        conv_out="conv_out",
        middle_resnet="mid_block.resnets.0",
        middle_attention="mid_block.attentions.0",
        size_embedder="add_embedding.linear_1",
        guidance_embedder="time_embedding.cond_proj",
        layers_per_level=layers,
        levels=[
            (f"down_blocks.{level}.resnets.0.conv2", f"down_blocks.{level}.attentions.0")
            for level in levels
        ],
        down_attentions=[
            [f"down_blocks.{level}.attentions.{layer}" for layer in range(layers)]
            for level in levels
        ],
        up_attentions=[
            [f"up_blocks.{level}.attentions.{layer}" for layer in range(layers + 1)]
            for level in levels
        ],
    )


def find_landmarks(header: CheckpointIndex) -> Landmarks:
    """Return the landmarks under whichever names the file uses."""
    return _ldm_landmarks(header) if header.has("input_blocks.") else _diffusers_landmarks(header)


def _depths(header: CheckpointIndex, attentions: list[list[str]]) -> list[int | list[int]]:
    """Count each level's transformer blocks: one number, or one a layer if its layers differ."""
    depths: list[int | list[int]] = []
    for level in attentions:
        counts = [header.count(f"{attention}.transformer_blocks.") for attention in level]
        depths.append(counts if len(set(counts)) > 1 else max(counts, default=0))
    return depths


def _deepest_attention(header: CheckpointIndex, marks: Landmarks) -> str:
    """Return the middle block's attention layer, or else the last on the way down."""
    for attention in (marks.middle_attention, *(first for _, first in reversed(marks.levels))):
        if header.has(f"{attention}.transformer_blocks."):
            return attention
    raise ModelError(f"{header.path}: it is a UNet that takes no prompt, which is not supported")


def _text_width(header: CheckpointIndex, attention: str) -> int:
    return header.side(f"{attention}.transformer_blocks.0.attn2.to_k.weight", 1)


def encoder_config(header: CheckpointIndex) -> Config:
    """Infer the config of the way down and the middle, which a ControlNet has too."""
    marks = find_landmarks(header)
    depths = _depths(header, marks.down_attentions)
    middle_depth = header.count(f"{marks.middle_attention}.transformer_blocks.")
    config: Config = {
        "in_channels": header.side(f"{marks.conv_in}.weight", 1),
        "block_out_channels": [header.side(f"{conv}.weight") for conv, _ in marks.levels],
        "layers_per_block": marks.layers_per_level,
        "down_block_types": [
            "CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths
        ],
        # The middle block takes its depth from the last level.
        "transformer_layers_per_block": [
            *(depth or 1 for depth in depths[:-1]),
            depths[-1] or middle_depth or 1,
        ],
        "cross_attention_dim": _text_width(header, _deepest_attention(header, marks)),
    }
    if not middle_depth:  # distilled models keep one residual block there, or nothing
        config["mid_block_type"] = "UNetMidBlock2D" if header.has(marks.middle_resnet) else None
    if header.has(marks.size_embedder):
        inputs = header.side(f"{marks.size_embedder}.weight", 1)
        config |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": inputs,
        }
    return config


def unet_traits(header: CheckpointIndex, stated: Config | None) -> UNetTraits | None:
    """Return a UNet's traits, or None if the tensors are not a UNet."""
    if not header.has("input_blocks.") and not header.has("down_blocks."):
        return None
    if stated:
        return UNetTraits(
            size_conditioned=stated.get("addition_embed_type") == "text_time",
            deepest_level_attends="CrossAttn" in str(stated.get("down_block_types", [""])[-1]),
            linear_projection=bool(stated.get("use_linear_projection")),
            text_width=None,
        )
    marks = find_landmarks(header)
    _, last_levels_attention = marks.levels[-1]
    attention = _deepest_attention(header, marks)
    return UNetTraits(
        size_conditioned=header.has(marks.size_embedder),
        deepest_level_attends=header.has(f"{last_levels_attention}.transformer_blocks."),
        text_width=_text_width(header, attention),
        linear_projection=len(header[f"{attention}.proj_in.weight"].shape) == 2,
    )


def _infer_unet(header: CheckpointIndex, heads: int | None) -> ComponentSpec:
    marks = find_landmarks(header)
    config = encoder_config(header)
    config |= {
        "out_channels": header.side(f"{marks.conv_out}.weight"),
        "up_block_types": [kind.replace("Down", "Up") for kind in config["down_block_types"][::-1]],
        # Despite its name, diffusers reads this as the number of heads.
        "attention_head_dim": [
            heads or max(1, width // HEAD_WIDTH) for width in config["block_out_channels"]
        ],
        "use_linear_projection": heads is None,
    }
    down, up = _depths(header, marks.down_attentions), _depths(header, marks.up_attentions)
    if up != down[::-1] or any(isinstance(depth, list) for depth in down):
        config["reverse_transformer_layers_per_block"] = [depth or 1 for depth in up]
    if header.has(marks.guidance_embedder):
        config["time_cond_proj_dim"] = header.side(f"{marks.guidance_embedder}.weight", 1)
    return ComponentSpec(config, header, marks.key_map)


def read_unet(
    header: CheckpointIndex, stated: Config | None, heads: int | None = None
) -> ComponentSpec:
    """Infer a UNet's config. A folder's is taken as it is, because shapes alone can mislead.

    `heads` is the number in every attention layer. None means one for each 64 channels.
    """
    if stated and "block_out_channels" not in stated:
        raise ModelError(f"{header.path}: its config.json lacks block_out_channels")
    part = ComponentSpec(stated, header, same_keys) if stated else _infer_unet(header, heads)
    inputs = part.config.get("in_channels", 4)
    if inputs not in (4, 9):
        kind = f", as that of {_KINDS_BY_INPUTS[inputs]} does" if inputs in _KINDS_BY_INPUTS else ""
        raise ModelError(
            f"{header.path}: its UNet takes {inputs} channels{kind}; "
            "4, or 9 for inpainting, are supported"
        )
    return part


def unet_activations(config: Config, cells: int) -> int:
    """Estimate the values alive at once in one row's pass, as a multiple of the first state."""
    return _STATES_ALIVE * cells * int(config["block_out_channels"][0])
