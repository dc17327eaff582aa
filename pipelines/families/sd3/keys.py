"""The parameters of SD3's transformer, under Stability's names."""

from pipelines.configs.dits import FINAL_LAYER_RULES, mlp_rules
from pipelines.formats.key_map import Rules, fused, rename_segments
from pipelines.specs.component import ComponentSpec


def _image_attention_rules(attention: str) -> Rules:
    stored = f"x_block.{attention}"
    return {
        **fused(attention + ".to_{}", f"{stored}.qkv"),
        f"{attention}.norm_q": f"{stored}.ln_q",
        f"{attention}.norm_k": f"{stored}.ln_k",
        f"{attention}.to_out.0": f"{stored}.proj",
    }


_RULES = {
    **FINAL_LAYER_RULES,
    "pos_embed.proj": "x_embedder.proj",
    "pos_embed.pos_embed": "pos_embed",
    **mlp_rules("time_text_embed.timestep_embedder", "t_embedder"),
    **mlp_rules("time_text_embed.text_embedder", "y_embedder"),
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
    **_image_attention_rules("attn"),
    **_image_attention_rules("attn2"),
}


def sd3_keys(name: str, part: ComponentSpec) -> str:
    """Map to Stability's names. The last block modulates its text as a final layer does."""
    stored = rename_segments(name, _RULES)
    last_block = part.config["num_layers"] - 1
    if name.startswith(f"transformer_blocks.{last_block}.norm1_context."):
        return f"{stored}[swapped]"
    return stored
