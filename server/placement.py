"""The settings that say where components compute, where their weights wait, and in how much."""

from typing import Any, ClassVar

from pydantic import BaseModel, ByteSize, ConfigDict, RootModel, field_validator, model_validator

from devices.device import Home

_COMPONENTS = {
    "text_encoders": ("te", "clip", "text_encoder"),
    "diffusion": ("unet", "dit"),
    "vae": (),
    "upscaler": (),
    "controlnet": (),
    "clip_vision": (),
}
EVERY_DEVICE = "all"


def _table(flag: str, example: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in flag.split(",") if item.strip()]
    if not all(value.strip() for _, _, value in pairs):
        raise ValueError(f"write it as {example}")
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


class _ByComponent(BaseModel):
    model_config = ConfigDict(extra="forbid")
    EXAMPLE: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _from_flag(cls, given: Any) -> Any:
        """`te=cuda:0+cpu,vae=cuda:1`, or a table that may use the same short names."""
        if isinstance(given, str):
            if cls is Weights and "=" not in given:
                return dict.fromkeys(_COMPONENTS, given)
            given = {
                k: v.split("+") if "+" in v else v for k, v in _table(given, cls.EXAMPLE).items()
            }
        if not isinstance(given, dict):
            return given
        names = {each: name for name, short in _COMPONENTS.items() for each in (name, *short)}
        if unknown := given.keys() - names.keys():
            raise ValueError(f"no component {min(unknown)!r}; there are {', '.join(names)}")
        return {names[name]: value for name, value in given.items()}


class Placement(_ByComponent):
    """Components that are not named compute on the worker's device."""

    EXAMPLE = "component=device, such as te=cpu,vae=cuda:1"

    text_encoders: str | list[str] | None = None  # one device per encoder
    diffusion: str | list[str] | None = None  # split by blocks
    vae: str | None = None
    upscaler: str | None = None
    controlnet: str | None = None
    clip_vision: str | None = None  # PhotoMaker's, or a video model's


class Weights(_ByComponent):
    """The homes of components that are not named are planned."""

    EXAMPLE = "component=home, such as te=disk,diffusion=ram"

    text_encoders: Home | list[Home] | None = None
    diffusion: Home | None = None
    vae: Home | None = None
    upscaler: Home | None = None
    controlnet: Home | None = None
    clip_vision: Home | None = None


class MemoryLimits(RootModel[dict[str, ByteSize]]):
    @model_validator(mode="before")
    @classmethod
    def _from_flag(cls, given: Any) -> Any:
        if isinstance(given, str) and "=" in given:
            return _table(given, "device=size, such as cuda:0=6GiB,cpu=12GB")
        return {EVERY_DEVICE: given} if isinstance(given, str | int | float) else given

    @field_validator("root")
    @classmethod
    def _has_units(cls, limits: dict[str, ByteSize]) -> dict[str, ByteSize]:
        if any(size < 10**6 for size in limits.values()):
            raise ValueError("it must be at least 1MB; give a unit, as in 8GiB")
        return limits


class WorkerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    device: str
    placement: Placement = Placement()
    weights: Weights = Weights()
