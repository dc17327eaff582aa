"""Reads how a model was trained: from marker tensors, metadata, and the YAML file beside it."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasPath, BaseModel, Field, ValidationError

from pipelines.errors import ModelError
from pipelines.formats.config_file import read_yaml
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import BetaSchedule, FamilySpec, FlowSchedule, Prediction
from pipelines.specs.model import ModelSpec
from pipelines.warning_log import warn

MARKERS = ("v_pred", "ztsnr", "edm_mean", "edm_std", "edm_vpred.")  # tensors that are no weights

_METADATA_KEYS = ("modelspec.prediction_type", "modelspec.predict_key")  # kohya's, and ComfyUI's
_PREDICTIONS: dict[str, Prediction] = {
    "eps": "epsilon",
    "epsilon": "epsilon",
    "v": "v",
    "v_prediction": "v",
}
_Beta = Annotated[float, Field(gt=0, lt=0.5)]


def _param(*keys: str) -> Any:
    return Field(None, validation_alias=AliasPath("model", "params", *keys))


class _LdmConfig(BaseModel):
    """What a latent diffusion config says that the tensors do not."""

    parameterization: str | None = _param("parameterization")
    scaling: str | None = _param("denoiser_config", "params", "scaling_config", "target")
    linear_start: _Beta | None = _param("linear_start")
    linear_end: _Beta | None = _param("linear_end")
    scale_factor: float | None = _param("scale_factor")


def config_beside(path: Path) -> Path:
    """Return where A1111 and Forge look for a checkpoint's config."""
    return path.parent / f"{path.stem}.yaml"


def marked_family(family: FamilySpec, header: CheckpointIndex) -> FamilySpec:
    """Return the family with the sampling that a file's marker tensors ask for."""
    if family.variant_for_markers and (variant := family.variant_for_markers(header)):
        return variant
    for name in header.tensors:
        if name.startswith("edm_"):
            raise ModelError(
                f"{header.path}: it is marked for a kind of EDM sampling that {family.label} "
                f"does not support (unknown tensor {name!r})"
            )
    return family


def marked_prediction(family: FamilySpec, header: CheckpointIndex) -> Prediction | None:
    """Return the type of prediction that the family has, or else that the file is marked with."""
    if family.prediction:
        return family.prediction
    if isinstance(family.noise, FlowSchedule):
        return "flow"
    if "v_pred" in header:
        return "v"
    for key in _METADATA_KEYS:
        if stated := header.metadata.get(key):
            if stated in _PREDICTIONS:
                return _PREDICTIONS[stated]
            warn(f"the model's metadata has the unknown {key} {stated[:40]!r}, which was ignored")
    return None


def _read_config(path: Path) -> _LdmConfig:
    try:
        return _LdmConfig.model_validate(read_yaml(path))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{first['loc'][-1]}: {first['msg']}"
    except ModelError as error:
        cause = str(error).removeprefix(f"{path}: ")
    warn(f"{path.name} was ignored ({cause}); if the model needs v-prediction, set `prediction`")
    return _LdmConfig()


def with_config_beside(model: ModelSpec, checkpoint: Path) -> ModelSpec:
    """Apply the prediction type and the betas of the YAML file beside a checkpoint, if any."""
    path = config_beside(checkpoint)
    family = model.family
    if not isinstance(family.noise, BetaSchedule) or not path.is_file():
        return model
    config = _read_config(path)
    stated = "v" if (config.scaling or "").endswith(".VScaling") else config.parameterization
    if stated and stated not in _PREDICTIONS:
        raise ModelError(f"{path}: the parameterization {stated[:40]!r} is not supported")
    # People copy the usual config beside any model, so only its "v" overrides the file's markers.
    prediction = _PREDICTIONS[stated] if stated else None
    if prediction != "v":
        prediction = model.prediction or prediction
    if config.scale_factor not in (None, family.latent_format.scale):
        warn(
            f"the scale_factor {config.scale_factor:g} in {path.name} is not that of "
            f"{family.label}, and was ignored; to use it, set `latent_scale`"
        )
    betas = replace(
        family.noise,
        start=config.linear_start or family.noise.start,
        end=config.linear_end or family.noise.end,
    )
    return replace(model, family=replace(family, noise=betas), prediction=prediction)
