"""Small random ControlNets, tiny decoders, embeddings, LoRAs and PhotoMakers."""

from functools import cache

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import weights
from pipelines.models.vision import IdentityEncoder
from tests.support import tiny, tiny_dits
from tests.support.adapters import adapter_of
from tests.support.generation import named

VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 1, "patch_size": 32, "image_size": 224, "projection_dim": 64}


def saved(tensors, path):
    path.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return named(path)


def denoiser_of(name):
    return (
        tiny_dits.networks(name)["transformer"]
        if name in tiny_dits.MODELS
        else tiny.networks(name)["unet"]
    )


@cache
def controlnet(name, label="control", **options):
    if name in tiny_dits.MODELS:
        config = {"num_layers": 1, "num_single_layers": 1} | options
        network = diffusers.FluxControlNetModel.from_config(denoiser_of(name).config, **config)
    else:
        config = {"in_channels": 4, "conditioning_embedding_out_channels": (8, 8, 16, 16)}
        network = diffusers.ControlNetModel.from_config(denoiser_of(name).config, **config)
    for key, parameter in weights.randomize(network, label).named_parameters():
        if "cond_embedding" in key or "hint_block" in key:  # or the hint fades on its way in
            parameter.data *= 2
    return network


@cache
def tiny_vae(channels=4):
    widths = {f"{half}_block_out_channels": (16,) * 4 for half in ("encoder", "decoder")}
    network = weights.randomize(
        diffusers.AutoencoderTiny(latent_channels=channels, **widths), "tiny"
    )
    network.decoder.layers[-1].weight.data /= 16
    network.decoder.layers[-1].bias.data += 0.5
    return network


def makers_decoder(channels=4):
    state = tiny_vae(channels).decoder.layers.state_dict()
    return {f"{int(k.partition('.')[0]) + 1}.{k.partition('.')[2]}": v for k, v in state.items()}


@cache
def photomaker():
    """Its encoder and its LoRA under their makers' names, and the UNet with that LoRA merged."""
    torch.manual_seed(0)
    state = weights.randomize(IdentityEncoder(192, **VISION), "photomaker").state_dict()
    encoder = {name.removeprefix("clip."): tensor for name, tensor in state.items()}
    encoder |= {
        k: v * 8 for k, v in encoder.items() if "projection" in k or "fuse_module.layer_norm" in k
    }  # so that photos matter
    lora, merged = adapter_of(
        denoiser_of("sdxl").state_dict(), "lora", "unet.", lambda k: "attn2.to_" in k, flat=False
    )
    lora = {
        k.replace("to_out.0", "to_out")
        .replace(".to_", ".processor.to_")
        .replace(".lora_", "_lora."): v
        for k, v in lora.items()
    }
    alphas = {name: lora.pop(name) for name in list(lora) if name.endswith("alpha")}
    scale = float(next(iter(alphas.values()))) / 3
    return encoder, {k: v * scale if ".up." in k else v for k, v in lora.items()}, merged(1)


def photomaker_file(path):
    encoder, lora, _ = photomaker()
    torch.save({"id_encoder": encoder, "lora_weights": lora}, path)
    return named(path)


def vision_encoder(**changes):
    config = transformers.CLIPVisionConfig(**VISION | changes)
    return weights.randomize(transformers.CLIPVisionModelWithProjection(config), "vision")


def files_for(name, folder):
    """One of each thing that the model can be given, and several LoRAs."""
    torch.manual_seed(0)
    folder, state = folder / f"steering-{name}", denoiser_of(name).state_dict()
    kinds = {"lora": "", "lokr": "attn", "loha_dora": "ff"}
    loras = {
        kind: adapter_of(
            state,
            kind,
            "lycoris_",
            lambda k, part=part: part in k or "feed_forward" in k or "_mlp" in k,
        )[0]
        for kind, part in kinds.items()
    }
    files = {"loras": [saved(tensors, folder / kind) for kind, tensors in loras.items()]}
    if name in tiny.CONFIGS or name == "flux":
        files["controlnet"] = saved(controlnet(name).state_dict(), folder / "control")
        files["decoder"] = saved(makers_decoder(16 if name == "flux" else 4), folder / "taesd")
        vectors = {"clip_l": torch.randn(2, 64)} | (
            {"clip_g": torch.randn(2, 128)} if name == "sdxl" else {}
        )
        files["embedding"] = saved(vectors, folder / "cat")
    if name == "sdxl":
        files["photomaker"] = photomaker_file(folder / "maker.bin")
    return files
