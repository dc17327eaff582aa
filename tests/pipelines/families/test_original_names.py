"""PixArt's and SVD's key maps, for which diffusers' library has no converter.

The pairs are the ones that diffusers' conversion scripts give (`convert_pixart_alpha_to_diffusers`
and `convert_svd_to_diffusers`). They cover the layers whose shapes would not show a swap.
"""

import pytest
import torch

from pipelines.families.pixart.spec import pixart_keys
from pipelines.families.svd.keys import svd_unet_keys
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.component import ComponentSpec
from pipelines.weights.key_maps import tensor_source
from pipelines.weights.state_dict import extract_parameter

# diffusers' name, the original name, and which of a fused tensor's six rows it takes
PIXART = [
    ("adaln_single.emb.timestep_embedder.linear_2", "t_embedder.mlp.2", range(6)),
    ("adaln_single.emb.resolution_embedder.linear_1", "csize_embedder.mlp.0", range(6)),
    ("adaln_single.emb.aspect_ratio_embedder.linear_1", "ar_embedder.mlp.0", range(6)),
    ("adaln_single.linear", "t_block.1", range(6)),
    ("caption_projection.linear_2", "y_embedder.y_proj.fc2", range(6)),
    ("pos_embed.proj", "x_embedder.proj", range(6)),
    ("proj_out", "final_layer.linear", range(6)),
    ("transformer_blocks.3.attn1.to_q", "blocks.3.attn.qkv", [0, 1]),
    ("transformer_blocks.3.attn1.to_k", "blocks.3.attn.qkv", [2, 3]),
    ("transformer_blocks.3.attn1.to_v", "blocks.3.attn.qkv", [4, 5]),
    ("transformer_blocks.3.attn1.to_out.0", "blocks.3.attn.proj", range(6)),
    ("transformer_blocks.3.attn2.to_q", "blocks.3.cross_attn.q_linear", range(6)),
    ("transformer_blocks.3.attn2.to_k", "blocks.3.cross_attn.kv_linear", [0, 1, 2]),
    ("transformer_blocks.3.attn2.to_v", "blocks.3.cross_attn.kv_linear", [3, 4, 5]),
    ("transformer_blocks.3.attn2.to_out.0", "blocks.3.cross_attn.proj", range(6)),
    ("transformer_blocks.3.ff.net.0.proj", "blocks.3.mlp.fc1", range(6)),
    ("transformer_blocks.3.ff.net.2", "blocks.3.mlp.fc2", range(6)),
]

RESNET = "down_blocks.1.resnets.1"
ATTENTION = "down_blocks.1.attentions.1"
SVD = {
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_2": "label_emb.0.2",
    f"{RESNET}.spatial_res_block.norm1": "input_blocks.5.0.in_layers.0",
    f"{RESNET}.spatial_res_block.conv1": "input_blocks.5.0.in_layers.2",
    f"{RESNET}.spatial_res_block.norm2": "input_blocks.5.0.out_layers.0",
    f"{RESNET}.spatial_res_block.conv2": "input_blocks.5.0.out_layers.3",
    f"{RESNET}.spatial_res_block.time_emb_proj": "input_blocks.5.0.emb_layers.1",
    f"{RESNET}.temporal_res_block.norm1": "input_blocks.5.0.time_stack.in_layers.0",
    f"{RESNET}.temporal_res_block.conv2": "input_blocks.5.0.time_stack.out_layers.3",
    f"{RESNET}.temporal_res_block.time_emb_proj": "input_blocks.5.0.time_stack.emb_layers.1",
    f"{ATTENTION}.transformer_blocks.0.norm1": "input_blocks.5.1.transformer_blocks.0.norm1",
    f"{ATTENTION}.temporal_transformer_blocks.0.norm1": "input_blocks.5.1.time_stack.0.norm1",
    f"{ATTENTION}.time_pos_embed.linear_2": "input_blocks.5.1.time_pos_embed.2",
    "mid_block.resnets.1.spatial_res_block.conv1": "middle_block.2.in_layers.2",
    "up_blocks.1.upsamplers.0.conv": "output_blocks.5.2.conv",
}
SVD_CONFIG = {
    "block_out_channels": [320, 640, 1280, 1280],
    "layers_per_block": 2,
    "down_block_types": ["CrossAttnDownBlockSpatioTemporal"] * 3 + ["DownBlockSpatioTemporal"],
    "up_block_types": ["UpBlockSpatioTemporal"] + ["CrossAttnUpBlockSpatioTemporal"] * 3,
}


@pytest.mark.parametrize(("name", "original", "rows"), PIXART)
def test_pixart(name, original, rows):
    part = ComponentSpec({}, CheckpointIndex(None, {}), pixart_keys)
    source = tensor_source(f"{name}.weight", part)
    assert source.name == f"{original}.weight"
    assert extract_parameter(torch.arange(6)[:, None], source).flatten().tolist() == list(rows)


@pytest.mark.parametrize(("name", "original"), SVD.items())
def test_stable_video_diffusion(name, original):
    part = ComponentSpec(SVD_CONFIG, CheckpointIndex(None, {}), svd_unet_keys)
    assert tensor_source(f"{name}.weight", part).name == f"{original}.weight"
