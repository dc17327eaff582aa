"""The diffusion transformers' parameters, under their makers' names."""

from pipelines.configs.unet_keys import hint_layer
from pipelines.formats.key_map import Rules, fused, rename_segments
from pipelines.specs.model import ComponentSpec


def _two_layers(ours: str, theirs: str, first: str = "mlp.0", second: str = "mlp.2") -> Rules:
    return {f"{ours}.linear_1": f"{theirs}.{first}", f"{ours}.linear_2": f"{theirs}.{second}"}


# diffusers' last modulation gives scale then shift, and everyone else's shift then scale.
_LAST = {
    "norm_out.linear": "final_layer.adaLN_modulation.1[swapped]",
    "proj_out": "final_layer.linear",
}
_FLUX_ENDS = _LAST | {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_text_embed.timestep_embedder": "time_in",
    "time_text_embed.text_embedder": "vector_in",
    "time_text_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
}
_FLUX_DOUBLE = {
    "transformer_blocks": "double_blocks",
    **fused("attn.to_{}", "img_attn.qkv"),
    **fused("attn.add_{}_proj", "txt_attn.qkv"),
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    "ff.net": "img_mlp",
    "ff_context.net": "txt_mlp",
    "img_mlp.0.proj": "img_mlp.0",
    "txt_mlp.0.proj": "txt_mlp.0",
}
_FLUX_SINGLE = {
    "single_transformer_blocks": "single_blocks",
    **fused("attn.to_{}", "linear1", runs=7),
    "proj_mlp": "linear1[3:7/7]",
    "proj_out": "linear2",
    "norm.linear": "modulation.lin",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
}


def flux(name: str, part: ComponentSpec) -> str:
    stacks = {"transformer_blocks": _FLUX_DOUBLE, "single_transformer_blocks": _FLUX_SINGLE}
    stored = rename_segments(name, stacks.get(name.partition(".")[0], _FLUX_ENDS))
    if ".norms." in stored:  # Chroma's
        stored = rename_segments(stored, {"weight": "scale"})
    renamed = stored.removesuffix(".scale") + ".weight"  # as ComfyUI saves them
    return renamed if renamed in part.header else stored


def flux_controlnet(name: str, part: ComponentSpec) -> str:
    if name.startswith("input_hint_block."):
        return hint_layer(name)
    return flux(rename_segments(name, {"controlnet_x_embedder": "pos_embed_input"}), part)


_SD3 = _LAST | {
    "pos_embed.proj": "x_embedder.proj",
    "pos_embed.pos_embed": "pos_embed",
    **_two_layers("time_text_embed.timestep_embedder", "t_embedder"),
    **_two_layers("time_text_embed.text_embedder", "y_embedder"),
    "transformer_blocks": "joint_blocks",
    **fused("attn.add_{}_proj", "context_block.attn.qkv"),
    "attn.norm_added_q": "context_block.attn.ln_q",
    "attn.norm_added_k": "context_block.attn.ln_k",
    "attn.to_add_out": "context_block.attn.proj",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    "ff_context.net.0.proj": "context_block.mlp.fc1",
    "ff_context.net.2": "context_block.mlp.fc2",
    "norm1.linear": "x_block.adaLN_modulation.1",
    "ff.net.0.proj": "x_block.mlp.fc1",
    "ff.net.2": "x_block.mlp.fc2",
}
for _attention in ("attn", "attn2"):
    _SD3 |= fused(_attention + ".to_{}", f"x_block.{_attention}.qkv")
    for _ours, _theirs in {"norm_q": "ln_q", "norm_k": "ln_k", "to_out.0": "proj"}.items():
        _SD3[f"{_attention}.{_ours}"] = f"x_block.{_attention}.{_theirs}"


def sd3(name: str, part: ComponentSpec) -> str:
    last_text_modulation = f"transformer_blocks.{part.config['num_layers'] - 1}.norm1_context."
    return rename_segments(name, _SD3) + (
        "[swapped]" if name.startswith(last_text_modulation) else ""
    )


_PIXART = {
    "pos_embed.proj": "x_embedder.proj",
    **_two_layers("caption_projection", "y_embedder.y_proj", "fc1", "fc2"),
    **_two_layers("adaln_single.emb.timestep_embedder", "t_embedder"),
    **_two_layers("adaln_single.emb.resolution_embedder", "csize_embedder"),
    **_two_layers("adaln_single.emb.aspect_ratio_embedder", "ar_embedder"),
    "adaln_single.linear": "t_block.1",
    "transformer_blocks": "blocks",
    **fused("attn1.to_{}", "attn.qkv"),
    "attn1.to_out.0": "attn.proj",
    "attn2.to_q": "cross_attn.q_linear",
    **fused("attn2.to_{}", "cross_attn.kv_linear", runs=2, letters="kv"),
    "attn2.to_out.0": "cross_attn.proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
    "proj_out": "final_layer.linear",
}


def pixart(name: str, part: ComponentSpec) -> str:
    return f"final_layer.{name}" if name == "scale_shift_table" else rename_segments(name, _PIXART)


_Z_IMAGE = {
    "all_final_layer.2-1": "final_layer",
    "all_x_embedder.2-1": "x_embedder",
    **fused("to_{}", "qkv"),
    "to_out.0": "out",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}


def z_image(name: str, part: ComponentSpec) -> str:
    return rename_segments(name, _Z_IMAGE)
