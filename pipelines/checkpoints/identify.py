"""Puts a model together from a checkpoint, a folder or separate files, by headers alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pipelines.checkpoints import detection, diffusers_folder
from pipelines.checkpoints.describe import flag, kind_of, wanted
from pipelines.configs import text_encoders, vaes
from pipelines.configs.video_unets import CONDITIONING_VAE
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import EncoderSpec, FamilySpec, FlowSchedule
from pipelines.specs.model import ComponentSpec, Config, ModelSpec, Prediction
from pipelines.text import tokenizers

UNET, VAE = "model.diffusion_model.", "first_stage_model."
IGNORED_KEYS = (
    r"model_ema\.|embedding_manager\.|denoiser\.|posterior_|(model\.)?model_sampling\.|ddim_"
    r"|\w*(alphas_cumprod\w*|betas|logvar|lvlb_weights|sigmas)$|.*\.position_ids$"
    r"|(cond_stage_model(\.1)?|conditioner\.embedders\.\d|text_encoders\.\w+)"
    r"\.(logit_scale|text_projection)"
)


@dataclass(frozen=True)
class Checkpoint:
    """A file, a folder of one network, or a diffusers folder, whose parts are read on demand."""

    path: Path
    header: CheckpointIndex | None = None
    config: Config | None = None

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return (
            cls(path)
            if diffusers_folder.is_pipeline(path)
            else cls(path, *diffusers_folder.read_component(path))
        )

    def within(self, *names: str) -> "tuple[CheckpointIndex, Config | None] | None":
        if self.header is not None:
            return self.header, self.config
        present = [self.path / name for name in names if (self.path / name).is_dir()]
        return diffusers_folder.read_component(present[0]) if present else None

    def denoiser(self) -> tuple[FamilySpec, ComponentSpec] | None:
        found = self.within(*diffusers_folder.DENOISER_FOLDERS)
        return detection.denoiser(*found) if found else None

    def vae(self) -> ComponentSpec | None:
        found = self.within("vae")
        return vaes.vae(*found) if found else None

    def text_encoder(self, spec: EncoderSpec, *, alone: bool) -> ComponentSpec | None:
        """Only a file that is named `alone`, for this encoder, may hold it without a prefix."""
        # Another family's folder may keep its T5 under another number.
        others = (
            diffusers_folder.ENCODER_FOLDERS if self.header is None and spec.kind == "t5" else ()
        )
        for whole, config in filter(None, map(self.within, dict.fromkeys((spec.folder, *others)))):
            header = whole.inside(spec.all_prefixes)
            if header.prefix == "te.":
                header = header.without(r"1\.")  # that is the second encoder
            named = header.prefix or alone or self.header is None
            if named and text_encoders.encoder_kind(header) == spec.kind:
                return text_encoders.text_encoder(header, spec, config)
        return None

    def refusal(self, expected: str) -> ModelError:
        kind = kind_of(self.header) if self.header else None
        return ModelError(
            f"{self.path}: not {expected}" + (f"; it looks like {kind}" if kind else "")
        )


def _marked_prediction(header: CheckpointIndex) -> Prediction | None:
    stated = header.metadata.get("modelspec.prediction_type")
    if "v_pred" in header or stated == "v":
        return "v"
    return "epsilon" if stated == "epsilon" else None


def _refuse_strays(header: CheckpointIndex, family: FamilySpec) -> None:
    """In a checkpoint, whatever lies outside the known parts."""
    if header.inside(detection.PREFIXES).prefix:
        text = (prefix for spec in family.encoders for prefix in spec.all_prefixes)
        known = (*detection.PREFIXES, *vaes.PREFIXES, *text, CONDITIONING_VAE, "v_pred", "ztsnr")
        header.refuse(k for k in header.without(IGNORED_KEYS).tensors if not k.startswith(known))


def _check_fit(model: ModelSpec) -> None:
    family, config, vae = model.family, model.diffusion.config, model.vae
    levels = len(vae.config.get("block_out_channels", range(4)))
    shape = vaes.latent_channels(vae), vaes.is_video_vae(vae), levels
    temporal = vae.config.get("_class_name") == vaes.TEMPORAL
    if shape != (family.latent_channels, family.video_vae, 4) or temporal != family.video:
        raise ModelError(f"{vae.header.path}: this VAE is for another family than {family.label}")
    clips = [part for spec, part in model.encoders if spec.kind == "clip"]
    if len(clips) == 2 and text_encoders.text_width(clips[0]) > text_encoders.text_width(clips[1]):
        raise ModelError(f"{clips[0].header.path}: it is the larger CLIP, which goes with --clip-g")
    keys = ("joint_attention_dim", "caption_channels", "cap_feat_dim", "cross_attention_dim")
    needed = next((config[key] for key in keys if config.get(key)), 0)
    for what, width, parts in (
        ("text", needed, [p for e, p in model.encoders if family.unet or e.kind != "clip"]),
        ("pooled", config.get("pooled_projection_dim"), [p for e, p in model.encoders if e.pooled]),
    ):
        supplied = sum(map(text_encoders.text_width, parts))
        if width and parts and supplied != width:
            names = " and ".join(dict.fromkeys(str(part.header.path) for part in parts))
            raise ModelError(
                f"{names}: the text encoders and the denoiser are from different models "
                f"({supplied} {what} channels, where {width} are needed)"
            )


def find_parts(
    family: FamilySpec, main: Checkpoint, apart: Mapping[str, Checkpoint]
) -> tuple[dict[str, ComponentSpec], list[str]]:
    """The text encoders and the VAE by their settings' names, and what is missing, in words."""
    parts, missing = {}, []
    for slot, spec in ({e.slot: e for e in family.encoders} | {"vae": None}).items():
        source = apart.get(slot, main)
        part = source.text_encoder(spec, alone=slot in apart) if spec else source.vae()
        if part:
            parts[slot] = part
        elif slot in apart:
            raise source.refusal(f"the {wanted(spec)} that {flag(slot)} needs")
        elif not (spec and spec.optional):
            missing.append(f"no {wanted(spec)} (supply one with {flag(slot)})")
    return parts, missing


def assemble(main: Checkpoint, apart: Mapping[str, Checkpoint]) -> ModelSpec:
    """`apart` holds the sources that replace or complete the main one, by their settings' names."""
    holder = apart.get("diffusion_model", main)
    if not (found := holder.denoiser()):
        raise holder.refusal("a checkpoint or a diffusion model of a supported family")
    family, diffusion = found
    if unused := apart.keys() - {"diffusion_model", "vae", *(e.slot for e in family.encoders)}:
        raise ModelError(f"{holder.path}: {family.label} has no use for {flag(min(unused))}")
    parts, missing = find_parts(family, main, apart)
    if missing:
        raise ModelError(f"{holder.path}: it is {family.label}, with {', '.join(missing)}")
    marked = holder.header or diffusion.header
    _refuse_strays(marked, family)
    if not diffusion.header.prefix:
        diffusion = replace(diffusion, header=diffusion.header.without("v_pred$|ztsnr$"))
    size = diffusion.config.get("sample_size")
    model = ModelSpec(
        name=holder.path.resolve().name if holder.path.is_dir() else holder.path.stem,
        family=family,
        text_encoders=tuple(part for slot, part in parts.items() if slot != "vae"),
        diffusion=diffusion,
        vae=parts["vae"],
        prediction="flow" if isinstance(family.noise, FlowSchedule) else _marked_prediction(marked),
        zero_snr="ztsnr" in marked,
        trained_size=8 * size if isinstance(size, int) else None,
    )
    _check_fit(model)
    if family.video:
        return replace(model, prediction="v", trained_size=None)
    if main.header is None and (holder is main or ((own := main.denoiser()) and own[0] == family)):
        model = diffusers_folder.with_configs(model, main.path)
    return replace(model, tokenizer=tokenizers.beside(model))


def identify(path: Path | None, vae: Path | None = None, **others: Path) -> ModelSpec:
    """`others` are named as their settings are. Without a `path`, `diffusion_model` is needed."""
    paths = others | ({"vae": vae} if vae else {})
    apart = {slot: Checkpoint.open(each) for slot, each in paths.items()}
    return assemble(Checkpoint.open(path) if path else apart["diffusion_model"], apart)
