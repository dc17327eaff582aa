"""ControlNets for the UNets and for FLUX.1, which must fit the model that they steer."""

from pipelines.configs import dits, unets
from pipelines.errors import AdapterError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.model import ComponentSpec, Config, ModelSpec

_SHARED = ("block_out_channels", "layers_per_block", "cross_attention_dim",
           "projection_class_embeddings_input_dim")  # fmt: skip
_INHERITED = ("attention_head_dim", "norm_num_groups", "use_linear_projection")


def _for_unet(header: CheckpointIndex, model: ModelSpec, stated: Config | None) -> ComponentSpec:
    original, unet = header.has("input_hint_block."), model.diffusion.config
    hint = ["conv_in", *(f"blocks.{i}" for i in (1, 3, 5))]
    names = [f"input_hint_block.{4 * i}" if original else f"controlnet_cond_embedding.{name}"
             for i, name in enumerate(hint)]  # fmt: skip
    config = stated or unets.encoder_config(header) | {k: unet[k] for k in _INHERITED if k in unet}
    config["conditioning_embedding_out_channels"] = [header.side(f"{n}.weight") for n in names]
    for key in _SHARED:
        if config.get(key) != unet.get(key):
            raise AdapterError(f"it is for another family than {model.family.label}")
    if config.get("in_channels", 4) != 4 or header.side(f"{names[0]}.weight", 1) != 3:
        raise AdapterError("it takes more than a latent and an RGB picture, which is not supported")
    return ComponentSpec(config, header, "ldm_controlnet" if original else "same")


def _for_flux(header: CheckpointIndex, model: ModelSpec) -> ComponentSpec:
    part = dits.flux(header)[1]
    config = dict(part.config)
    for key in ("num_attention_heads", "joint_attention_dim", "pooled_projection_dim"):
        if config[key] != model.diffusion.config[key]:
            raise AdapterError(f"it is for another family than {model.family.label}")
    if header.has("controlnet_mode_embedder."):
        config["num_mode"] = header.side("controlnet_mode_embedder.weight")
    if header.has("input_hint_block."):  # XLabs' read pixels, and the others a latent
        config |= {"conditioning_embedding_channels": 16, "patch_size": 2}
    return ComponentSpec(config, header, "flux_controlnet" if part.key_map == "flux" else "same")


def controlnet(header: CheckpointIndex, stated: Config | None, model: ModelSpec) -> ComponentSpec:
    header = header.inside(["control_model."])
    for_flux = header.has("controlnet_blocks.")
    if not for_flux and not any(map(header.has, ("zero_convs.", "controlnet_down_blocks."))):
        raise AdapterError("it is not a ControlNet")
    if for_flux and model.family.name.startswith("flux"):
        return _for_flux(header, model)
    if not for_flux and model.family.unet:
        return _for_unet(header, model, stated)
    raise AdapterError(f"it is for another family than {model.family.label}")
