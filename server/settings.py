"""The server's settings: flags over the environment over a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    SettingsConfigDict,
    SettingsError,
)

from devices.device import PrecisionName
from pipelines.catalog.parts import Prediction

_COMPONENTS = {
    "text_encoders": ("te", "clip", "text_encoder"),
    "diffusion": ("unet", "dit"),
    "vae": (),
    "upscaler": (),
}


class StartupError(Exception):
    """The server cannot start. The message is one line that names the cause."""


class Placement(BaseModel):
    """Where components sit. Those not named sit on the worker's device."""

    model_config = ConfigDict(extra="forbid")

    text_encoders: str | list[str] | None = None
    diffusion: str | None = None
    vae: str | None = None
    upscaler: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_flag(cls, given: Any) -> Any:
        """`te=cuda:0+cpu,vae=cuda:1`, or a table that may use the same short names."""
        if isinstance(given, str):
            pairs = [item.partition("=") for item in given.split(",") if item.strip()]
            if not all(device.strip() for _, _, device in pairs):
                raise ValueError("write it as component=device, such as te=cpu,vae=cuda:1")
            given = {k.strip().lower(): v.split("+") if "+" in v else v for k, _, v in pairs}
        if not isinstance(given, dict):
            return given
        names = {each: name for name, short in _COMPONENTS.items() for each in (name, *short)}
        if unknown := given.keys() - names.keys():
            raise ValueError(f"no component {min(unknown)!r}; there are {', '.join(names)}")
        return {names[name]: device for name, device in given.items()}


class WorkerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    device: str
    placement: Placement = Placement()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="LATENTD_", env_ignore_empty=True, extra="forbid")

    model: str | None = Field(
        None, description="a .safetensors or .ckpt file, a diffusers folder or a hub id"
    )
    vae: str | None = Field(None, description="a VAE to use instead of the model's own")
    upscaler: str | None = Field(None, description="an ESRGAN or Real-ESRGAN file")
    prediction: Prediction | None = Field(None, description="what the model predicts")
    zero_snr: bool | None = Field(None, description="the model was trained to zero terminal SNR")
    max_native_size: int | None = Field(
        None, ge=8, multiple_of=8, description="draw no side larger than this, and upscale instead"
    )

    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(7860, ge=0, le=65535, description="the port to listen on; 0 picks a free one")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="the least serious messages to show"
    )

    device: Annotated[list[str], NoDecode] = Field(
        [], description="run a worker on this device; repeat it for more workers"
    )
    place: Annotated[Placement, NoDecode] = Field(
        Placement(), description="where every worker's components sit, such as te=cpu,vae=cuda:1"
    )
    workers: list[WorkerSettings] = []
    precision: PrecisionName = Field("auto", description="auto is fp32 on a CPU and fp16 on a GPU")
    tuned: bool = Field(True, description="use the tuned kernels")
    threads: int | None = Field(None, ge=1, description="CPU threads, shared among the workers")
    max_batch: int = Field(8, ge=1, description="pictures that one worker draws at once")

    max_queue: int = Field(256, ge=1, description="waiting pictures at which requests get 429")
    max_count: int = Field(64, ge=1, description="pictures per request")
    max_steps: int = Field(250, ge=1, description="steps per pass")
    max_size: int = Field(4096, ge=8, le=16376, description="the longest side of a drawn picture")
    max_megapixels: int = Field(72, ge=1, le=170, description="of an uploaded or upscaled picture")
    max_prompt_chunks: int = Field(128, ge=1, description="75-token chunks per prompt")
    max_body_mb: int = Field(64, ge=1, description="the size of a request's body")

    @field_validator("device", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        listed = [given] if isinstance(given, str) else given
        if not isinstance(listed, list):
            return given
        return [name.strip() for each in listed for name in str(each).split(",")]


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path}: not valid TOML in UTF-8 ({error})") from error


def load_settings(flags: dict[str, Any], config: Path | None = None) -> Settings:
    try:
        environment = EnvSettingsSource(Settings)()
        # Kubernetes sets LATENTD_PORT=tcp://... in every pod beside a Service called latentd.
        if str(environment.get("port")).startswith("tcp://"):
            del environment["port"]
        values = {"port": Settings.model_fields["port"].default}
        for source in (_read_toml(config) if config else {}, environment, flags):
            if "workers" in source:  # `device` wins over `workers`, but not from a weaker source
                values.pop("device", None)
            values |= source
        return Settings(**values)
    except SettingsError as error:
        raise StartupError(f"{error}: it must be JSON") from error
    except ValidationError as error:
        first = error.errors()[0]
        unknown = first["type"] == "extra_forbidden"
        message = "no such setting" if unknown else first["msg"].removeprefix("Value error, ")
        raise StartupError(f"setting {'.'.join(map(str, first['loc']))}: {message}") from error
