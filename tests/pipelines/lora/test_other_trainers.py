"""LoRAs under other trainers' names, for a model's relatives, and with embeddings in them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.reference import psnr
from pipelines.checkpoints.identify import UNET, identify
from pipelines.engine.calls import run_alone
from pipelines.errors import AdapterError
from pipelines.generate.dispatch import run_task
from pipelines.tasks import Lora
from pipelines.text import prompts
from tests.pipelines.lora.test_loras import PAIR, for_one_layer
from tests.support import tiny, tiny_dits
from tests.support.adapters import adapter_of
from tests.support.aux_files import saved
from tests.support.generation import SAME, generate_pixels, load, opened, task

QUICK = task(steps=1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def file_of(tmp_path):
    """Save tensors under a new name each time."""
    return lambda tensors: saved(tensors, tmp_path / f"file{len(list(tmp_path.iterdir()))}")


def deltas_of(pipeline, file):
    """Return the matrix that a LoRA adds to each layer."""
    patches = pipeline.aux_models.loras.get(file).patches.values()
    return {layer: delta.matrix(None) for each in patches for layer, delta in each.deltas.items()}


@pytest.mark.parametrize(("name", "lacked"), [("chroma", "_mod_lin"), ("flux_schnell", "guidance")])
def test_a_dev_lora_applies_to_the_layers_that_a_relative_shares(dits, name, lacked, file_of):
    dev = tiny_dits.part_tensors("flux")["diffusion_model"]
    tensors, _ = adapter_of(
        dev, "lora", "lora_unet_", lambda key: "_blocks" in key or lacked in key
    )
    lacks = (lacked, "modulation_lin") if name == "chroma" else (lacked,)
    shared = {k: v for k, v in tensors.items() if not any(word in k for word in lacks)}
    pipeline = dits.pipeline(name)
    work = replace(QUICK, cfg_scale=1, loras=(Lora(file_of(tensors)),))
    expected = generate_pixels(pipeline, replace(work, loras=(Lora(file_of(shared)),)))
    for _ in ("loaded", "cached"):
        image = run_alone(run_task(pipeline, work))
        [warning] = image.warnings
        assert warning.startswith("'file0': only part of this LoRA is applied")
        assert psnr(opened(image.data), expected) >= SAME
    assert psnr(generate_pixels(pipeline, replace(work, loras=())), expected) < SAME


def test_xlabs_names_mean_the_makers_layers(dits, file_of):
    width = tiny_dits.WIDTH
    theirs, ours = {}, {}
    for block, name, layer, rows, columns in [
        ("double", "qkv_lora1", "img_attn.qkv", 3, 1),
        ("double", "proj_lora2", "txt_attn.proj", 1, 1),
        ("single", "qkv_lora", "linear1", 3, 1),
        ("single", "proj_lora", "linear2", 1, 5),
    ]:
        up, down = torch.randn(rows * width, 2), torch.randn(2, columns * width)
        theirs[f"{block}_blocks.0.processor.{name}.up.weight"] = up
        theirs[f"{block}_blocks.0.processor.{name}.down.weight"] = down
        if layer == "linear1":
            up = torch.cat([up, torch.zeros(4 * width, 2)])
        ours[f"diffusion_model.{block}_blocks.0.{layer}.diff"] = up @ down
    found, expected = (deltas_of(dits.pipeline("flux"), file_of(each)) for each in (theirs, ours))
    assert len(found) == 8
    for layer, matrix in expected.items():
        torch.testing.assert_close(found.get(layer, matrix * 0), matrix)


PROJECTION = "mid_block.attentions.0.proj_out"


@pytest.mark.parametrize(
    ("layer", "down", "up", "more"),
    [
        (f"unet.{PROJECTION}", "lora_A", "lora_B", {"alpha": torch.tensor(1)}),
        (f"unet.base_model.model.{PROJECTION}", "lora_A.x.weight", "lora_B.x.weight", {}),
        (f"unet._orig_mod.{PROJECTION}", "lora.down.weight", "lora.up.weight", {}),
    ],
)
def test_other_spellings(zoo, layer, down, up, more, file_of):
    tensors = {down: torch.randn(2, 64), up: torch.randn(64, 2)}
    tensors |= more or {"scale": torch.tensor(0.5), "alpha": torch.tensor(7.0)}
    [matrix] = deltas_of(zoo.pipeline("sd1"), file_of(for_one_layer(tensors, layer))).values()
    torch.testing.assert_close(matrix, tensors[up] @ tensors[down] / 2)


def test_tables_norms_and_biases_under_comfyuis_and_pefts_names(zoo, file_of):
    changed = tiny.tensors("sd1")
    clip = next(key for key in changed if "token_embedding" in key).partition("embeddings.")[0]
    comfyui = "text_encoders.clip_l.transformer.text_model."
    tensors = {}

    def add(name, delta):
        changed[name] = changed[name].float() + delta
        return delta

    tokens = f"{clip}embeddings.token_embedding.weight"
    rows, columns = torch.randn(2, len(changed[tokens])), torch.randn(64, 2) / 8
    add(tokens, (columns @ rows).T)
    tensors["text_encoder.embeddings.token_embedding.lora_embedding_A"] = rows
    tensors["text_encoder.embeddings.token_embedding.lora_embedding_B"] = columns
    tensors[f"{comfyui}embeddings.position_embedding.diff"] = add(
        f"{clip}embeddings.position_embedding.weight", torch.randn(77, 64) / 8
    )
    add(f"{UNET}out.0.weight", torch.rand(32))
    tensors["diffusion_model.out.0.set_weight"] = changed[f"{UNET}out.0.weight"].clone()
    tensors["diffusion_model.out.2.bias.diff"] = add(f"{UNET}out.2.bias", torch.randn(4) / 4)

    expected = generate_pixels(load(identify(file_of(changed).path)), QUICK)

    def similarity(lora):
        work = replace(QUICK, loras=(Lora(file_of(lora)),))
        return psnr(generate_pixels(zoo.pipeline("sd1"), work), expected)

    assert similarity(tensors) >= SAME
    for word in ("token_", "position_", "set_weight", "bias"):
        assert similarity({k: v for k, v in tensors.items() if word not in k}) < SAME, word


def test_an_inpainting_models_further_inputs_are_left_alone(zoo, file_of):
    delta = torch.randn(32, 4, 3, 3)
    file = file_of({"lora_unet_conv_in.diff": delta})
    [matrix] = deltas_of(zoo.pipeline("sd1_inpaint"), file).values()
    assert torch.equal(matrix.view(32, 9, 3, 3), torch.cat([delta, torch.zeros(32, 5, 3, 3)], 1))


def test_a_rank_limit_keeps_the_first_ranks_at_their_scale(zoo, file_of):
    up, down = torch.randn(64, 4), torch.randn(4, 64)
    pair = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(2.0)}
    whole = file_of(for_one_layer(pair, f"unet.{PROJECTION}"))
    first = file_of({f"unet.{PROJECTION}.diff": up[:, :1] @ down[:1] / 2})
    pipeline = zoo.pipeline("sd1")
    limited, expected, unlimited = (
        generate_pixels(pipeline, replace(QUICK, loras=(lora,)))
        for lora in (Lora(whole, max_rank=1), Lora(first), Lora(whole))
    )
    assert psnr(limited, expected) >= SAME > psnr(unlimited, expected)
    # A remote stage's process gets only the source.
    patch = pipeline.aux_models.loras.get(whole).with_max_rank(1).patches["diffusion"]
    [delta] = pipeline.aux_models.adapter(patch.source).patches["diffusion"].deltas.values()
    assert len(delta.form.down) == 1


@pytest.mark.parametrize(
    ("name", "endings"), [("sd1", ["string_to_param.*"]), ("sdxl", ["clip_l", "clip_g"])]
)
def test_a_bundled_embeddings_word_works(zoo, name, endings, file_of):
    tokens = torch.tensor(prompts.tokenize("red circle"))
    encoders = [network for key, network in tiny.networks(name).items() if "text" in key]
    tensors = {
        f"bundle_emb.My.Thing.{ending}": encoder.get_input_embeddings()(tokens).detach()
        for ending, encoder in zip(endings, encoders, strict=True)
    }
    tensors["bundle_emb.other.emb_params"] = torch.ones(1, 5)
    tensors |= for_one_layer(PAIR, "lora_te1_text_model_encoder_layers_0_self_attn_v_proj")
    work = replace(QUICK, prompt="a my.thing", loras=(Lora(file_of(tensors), 0.01, 0.01),))
    image = run_alone(run_task(zoo.pipeline(name), work))
    expected = generate_pixels(zoo.pipeline(name), replace(work, prompt="a red circle"))
    assert np.array_equal(opened(image.data), expected)
    [warning] = image.warnings
    assert "its embedding 'other' is skipped" in warning


def test_an_unknown_tensor_among_known_ones_gets_a_warning(zoo, file_of):
    file = file_of(for_one_layer(PAIR) | {"training.step": torch.ones(1)})
    image = run_alone(run_task(zoo.pipeline("sd1"), replace(QUICK, loras=(Lora(file, 0.01),))))
    [warning] = image.warnings
    assert "unknown and skipped, such as 'training.step'" in warning


def test_a_lora_of_which_nothing_fits_names_its_model(zoo, file_of):
    pair = {"lora_down.weight": torch.ones(1, 3072), "lora_up.weight": torch.ones(3072, 1)}
    file = file_of(for_one_layer(pair, "lora_unet_double_blocks_0_img_attn_proj"))
    with pytest.raises(AdapterError, match=r"another family.*a LoRA for FLUX\.1"):
        zoo.pipeline("sd1").aux_models.loras.get(file)
