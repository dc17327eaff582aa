"""Small random models of the transformer families, built by the libraries alone."""

import inspect
import re
from functools import cache

import diffusers
import transformers
from safetensors.torch import save_file

from benchmarks import reference, weights
from pipelines.checkpoints.identify import UNET, identify
from pipelines.families.registry import FAMILIES
from tests.support import tiny_tokenizers
from tests.support.generation import load

WIDTH = 256  # the least that k-quants divide
_FLUX = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 2}
_FLUX["joint_attention_dim"] = WIDTH
_SD3 = {"num_layers": 3, "num_attention_heads": 2, "caption_projection_dim": 128}
_SD3 |= {"joint_attention_dim": WIDTH, "pooled_projection_dim": 192, "pos_embed_max_size": 12}
_PIXART = {"num_layers": 2, "num_attention_heads": 3, "cross_attention_dim": 216}
_PIXART["caption_channels"] = WIDTH
_BY_SIZE = {"use_dynamic_shifting": True}

# By model: its family, its name in diffusers, its config, its naming and its scheduler's config.
MODELS = {
    "sd3": ("sd3", "SD3", _SD3, "sd3", {"shift": 3.0}),
    "sd35": (
        "sd3",
        "SD3",
        _SD3 | {"qk_norm": "rms_norm", "dual_attention_layers": (0, 1)},
        "sd3",
        {"shift": 3.0},
    ),
    "flux": (
        "flux",
        "Flux",
        _FLUX | {"guidance_embeds": True, "pooled_projection_dim": 64},
        "flux",
        _BY_SIZE,
    ),
    "flux_schnell": ("flux_schnell", "Flux", _FLUX | {"pooled_projection_dim": 64}, "flux", {}),
    "chroma": (
        "chroma",
        "Chroma",
        _FLUX | {"approximator_hidden_dim": 64, "approximator_layers": 2},
        "flux",
        _BY_SIZE,
    ),
    "pixart": ("pixart", "PixArt", _PIXART | {"use_additional_conditions": False}, "pixart", None),
    "pixart_alpha": ("pixart_alpha", "PixArt", _PIXART, "pixart", None),
    "qwen_image": (
        "qwen_image",
        "QwenImage",
        {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": WIDTH},
        "same",
        _BY_SIZE | {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02},
    ),
    "z_image": (
        "z_image",
        "ZImage",
        {"dim": 384, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3}
        | {"cap_feat_dim": WIDTH, "axes_lens": [1536, 512, 512]},
        "z_image",
        {"shift": 3.0},
    ),
}
_PIPELINES = {"sd3": "StableDiffusion3", "pixart": "PixArtSigma", "pixart_alpha": "PixArtAlpha"}
_LANGUAGE = {"vocab_size": tiny_tokenizers.ROWS, "hidden_size": WIDTH, "intermediate_size": WIDTH}
_LANGUAGE |= {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
_LANGUAGE["rms_norm_eps"] = 1e-6
_LATENTS = {"sd3": (1.5305, 0.0609), "pixart": (0.13025, None), "pixart_alpha": (0.18215, None)}


def family_of(name):
    return FAMILIES[MODELS[name][0]]


@cache
def text_encoder(slot, kind, projected):
    if kind == "clip":
        width, activation = (64, "quick_gelu") if slot == "clip_l" else (128, "gelu")
        config = transformers.CLIPTextConfig(**weights.clip(width, 3, activation))
        config.projection_dim = width
        network = getattr(transformers, "CLIPTextModel" + "WithProjection" * projected)(config)
    elif kind == "t5":
        sizes = {"d_model": WIDTH, "d_ff": WIDTH, "d_kv": 32, "num_heads": 2, "num_layers": 2}
        config = transformers.T5Config(
            vocab_size=tiny_tokenizers.ROWS, feed_forward_proj="gated-gelu", **sizes
        )
        network = transformers.T5EncoderModel(config)
    elif kind == "qwen3":
        rotation = {"rope_type": "default", "rope_theta": 1e6}
        config = transformers.Qwen3Config(**_LANGUAGE, rope_parameters=rotation)
        network = transformers.Qwen3ForCausalLM(config)
    else:
        rotation = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        sight = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        config = transformers.Qwen2_5_VLConfig(
            text_config=_LANGUAGE | {"rope_parameters": rotation},
            vision_config=sight | {"out_hidden_size": WIDTH},
        )
        network = transformers.Qwen2_5_VLForConditionalGeneration(config)
    weights.randomize(network, slot)
    if kind == "t5":  # it does not scale its attention, which would be all or nothing
        for block in network.encoder.block:
            block.layer[0].SelfAttention.q.weight.data /= 4
    return network


@cache
def vae(family):
    if family == "qwen_image":
        return weights.randomize(diffusers.AutoencoderKLQwenImage(base_dim=16), "vae")
    scale, shift = _LATENTS.get(family, (0.3611, 0.1159))
    config = weights.vae([32] * 4, 1, scaling_factor=scale, shift_factor=shift)
    if shift:
        config |= {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
    return weights.randomize(diffusers.AutoencoderKL(**config), "vae")


@cache
def networks(name):
    """By their names in a diffusers folder."""
    family, library_name, config, *_ = MODELS[name]
    denoiser = getattr(diffusers, f"{library_name}Transformer2DModel")(**config)
    for key, parameter in weights.randomize(denoiser, name).named_parameters():
        # Even attention would drown one word among hundreds of tokens of padding.
        if re.search(r"(norm_q|add_v_proj|attn2.to_v)\.weight", key):
            parameter.data *= 2 if "norm_q" in key else 4
    built = {"transformer": denoiser, "vae": vae(family)}
    return built | {
        e.folder: text_encoder(e.slot, e.kind, e.projected) for e in family_of(name).encoders
    }


def tokenizers(name):
    clips = {"clip_l": reference.ClipTokenizer(49407), "clip_g": reference.ClipTokenizer(0)}
    others = clips | {"t5xxl": tiny_tokenizers.t5(), "llm": tiny_tokenizers.qwen()}
    encoders = family_of(name).encoders
    return {e.folder.replace("text_encoder", "tokenizer"): others[e.slot] for e in encoders}


def scheduler(name):
    if (config := MODELS[name][4]) is None:
        return diffusers.EulerDiscreteScheduler(timestep_spacing="trailing")
    return diffusers.FlowMatchEulerDiscreteScheduler(**config)


def their_pipeline(name, task="", **replaced):
    family, library_name, *_ = MODELS[name]
    kind = getattr(diffusers, f"{_PIPELINES.get(family, library_name)}{task}Pipeline")
    parts = networks(name) | tokenizers(name) | {"scheduler": scheduler(name)} | replaced
    pipeline = kind(**{k: v for k, v in parts.items() if k in inspect.signature(kind).parameters})
    pipeline.set_progress_bar_config(disable=True)
    if family == "qwen_image":  # it counts the tokens before the prompt in the real vocabulary
        opening = pipeline.prompt_template_encode.partition("{}")[0]
        pipeline.prompt_template_encode_start_idx = len(pipeline.tokenizer(opening).input_ids)
    return pipeline


def part_tensors(name):
    """Each part under its maker's names, by the setting that takes it."""
    built, (_, _, config, key_map, _) = networks(name), MODELS[name]
    video = family_of(name).vae.kind == "causal_3d"
    parts = {
        "diffusion_model": weights.export_tensors(built["transformer"], config, key_map),
        "vae": weights.export_tensors(
            built["vae"], built["vae"].config, "wan_vae" if video else "ldm_vae"
        ),
    }
    for encoder in family_of(name).encoders:
        parts[encoder.slot] = weights.export_tensors(built[encoder.folder], {}, "same")
    return parts


def all_in_one(name):
    prefixes = {"diffusion_model": UNET, "vae": "vae."}
    prefixes |= {e.slot: e.all_prefixes[0] for e in family_of(name).encoders}
    parts = part_tensors(name)
    return {prefixes[slot] + k: v for slot, tensors in parts.items() for k, v in tensors.items()}


class Zoo:
    """Writes and loads each model once, when it is first asked for."""

    def __init__(self, folder):
        self.root = folder
        self.pipeline = cache(lambda name, kind="split": load(self.model(name, kind)))
        self.files, self.folder = cache(self._files), cache(self._folder)

    def _files(self, name):
        paths = {}
        for slot, tensors in part_tensors(name).items():
            paths[slot] = self.root / f"{name}-{slot}.safetensors"
            save_file(tensors, paths[slot])
        return paths

    def _folder(self, name):
        for part, each in (
            networks(name) | tokenizers(name) | {"scheduler": scheduler(name)}
        ).items():
            if hasattr(each, "save_pretrained"):
                sharded = {"max_shard_size": "2MB"} if part == "transformer" else {}
                each.save_pretrained(self.root / name / part, **sharded)
        return self.root / name

    def tokenizer(self, name):
        kind = "t5" if family_of(name).encoders[-1].kind == "t5" else "qwen"
        if not (path := self.root / f"{kind}.json").exists():
            getattr(tiny_tokenizers, kind)().backend_tokenizer.save(str(path))
        return path

    def model(self, name, kind="split", **replaced):
        """`replaced` holds other files for some parts, or None to leave one out."""
        if kind == "folder":
            return identify(self.folder(name), **replaced)
        if kind == "split":
            model = identify(None, **{k: v for k, v in (self.files(name) | replaced).items() if v})
        else:
            save_file(all_in_one(name), self.root / f"{name}.safetensors")
            model = identify(self.root / f"{name}.safetensors", **replaced)
        return model.with_tokenizer(model.tokenizer or self.tokenizer(name))

    def flags(self, name, **replaced):
        paths = self.files(name) | {"tokenizer": self.tokenizer(name)} | replaced
        return [f"--{slot.replace('_', '-')}={path}" for slot, path in paths.items() if path]
