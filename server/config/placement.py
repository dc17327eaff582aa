"""The settings that say where components compute, where their weights wait, and in how much."""

from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ByteSize, ConfigDict, RootModel, field_validator, model_validator

from devices.device import Residency

_COMPONENTS = {
    "text_encoders": ("te", "clip", "text_encoder"),
    "diffusion": ("unet", "dit"),
    "vae": (),
    "upscaler": (),
    "controlnet": (),
    "clip_vision": (),
}
EVERY_DEVICE = "all"

T = TypeVar("T")


def _table(flag: str, example: str, bare: Iterable[str] = ()) -> dict[str, str]:
    """A value without a key is for all of `bare`."""
    table, general = dict[str, str](), dict[str, str]()
    for item in filter(str.strip, flag.split(",")):
        key, equals, value = (piece.strip() for piece in item.rpartition("="))
        if not value or not (equals or bare):
            raise ValueError(f"write it as {example}")
        if equals:
            table[key.lower()] = value
        else:
            general = dict.fromkeys(bare, value)
    return general | table


class ByComponent(BaseModel, Generic[T]):
    model_config = ConfigDict(extra="forbid")
    EXAMPLE: ClassVar[str] = "value, or as component=value,component=value"
    TAKES_ONE_VALUE: ClassVar[bool] = True

    text_encoders: T | list[T] | None = None  # one per encoder
    diffusion: T | None = None
    vae: T | None = None
    upscaler: T | None = None
    controlnet: T | None = None
    clip_vision: T | None = None  # PhotoMaker's, or a video model's

    @model_validator(mode="before")
    @classmethod
    def _from_flag(cls, given: Any) -> Any:
        """`te=cuda:0+cpu,vae=cuda:1`, or a table that may use the same short names."""
        if isinstance(given, str):
            table = _table(given, cls.EXAMPLE, _COMPONENTS if cls.TAKES_ONE_VALUE else ())
            given = {k: v.split("+") if "+" in v else v for k, v in table.items()}
        if not isinstance(given, dict):
            return given
        names = {each: name for name, short in _COMPONENTS.items() for each in (name, *short)}
        if unknown := given.keys() - names.keys():
            raise ValueError(f"no component {min(unknown)!r}; there are {', '.join(names)}")
        return {names[name]: value for name, value in given.items()}


class PlacementSettings(ByComponent[str]):
    """Components that are not named compute on the worker's device."""

    EXAMPLE = "component=device, such as te=cpu,vae=cuda:1"
    TAKES_ONE_VALUE = False

    diffusion: str | list[str] | None = None  # type: ignore[assignment]  # several split it


class ResidencySettings(ByComponent[Residency]):
    """The homes of components that are not named are planned."""

    EXAMPLE = "component=home, such as te=disk,diffusion=ram"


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
    placement: PlacementSettings = PlacementSettings()
    weights: ResidencySettings = ResidencySettings()
