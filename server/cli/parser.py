"""The `latentd` command."""

import argparse
import asyncio
import os
import sys
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from devices.errors import UnknownDeviceError
from pipelines.errors import ModelError
from server import VERSION
from server.cli import sdcpp_flags
from server.config.settings import Settings, load_settings
from server.errors import StartupError
from server.logs import configure_logging

# Their flags may be repeated.
_TABLES = ("place", "weights", "max_memory", "dtype", "flash_attention", "conv_direct")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """One flag per setting. Values stay text, for the settings model to check."""
    for name, field in Settings.model_fields.items():
        if field.description is None:
            continue
        kinds = (field.annotation, *get_args(field.annotation))
        shown = f" (default: {field.default})" if isinstance(field.default, int | str) else ""
        options: dict[str, Any] = {"help": field.description + shown, "default": argparse.SUPPRESS}
        if bool in kinds:
            options["action"] = argparse.BooleanOptionalAction
        elif name in ("device", "api_keys", "cors_origins", "warmup_sizes", *_TABLES):
            options["action"] = "append"
        elif choices := [
            c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)
        ]:
            options["choices"] = choices
        # stable-diffusion.cpp has these two with an underscore.
        other = [f"--{name}"] if name in ("clip_l", "clip_g") else []
        parser.add_argument(f"--{name.replace('_', '-')}", *other, **options)
    parser.add_argument(
        "--config",
        type=Path,
        default=os.environ.get("LATENTD_CONFIG") or None,
        help="a TOML file of settings",
    )
    sdcpp_flags.add_flags(parser)


def _add_conversion(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a weights file, or one network's folder")
    parser.add_argument("output", type=Path, help="a name that ends in .gguf or .safetensors")
    parser.add_argument("--type", help="such as q4_k, q8_0, bf16 or f8_e4m3 (default: as stored)")
    parser.add_argument(
        "--tensor-type-rules",
        dest="rules",
        action="append",
        default=[],
        help=r"regex=type, such as '^vae\.=f16,attn=q8_0'; the first match wins over --type",
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="latentd", description="An image-generation server.")
    parser.add_argument("--version", action="version", version=f"latentd {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_settings(commands.add_parser("serve", help="serve a model over HTTP"))
    _add_settings(commands.add_parser("devices", help="list devices, and what would sit on each"))
    _add_settings(commands.add_parser("doctor", help="try every device, and say what is missing"))
    _add_settings(commands.add_parser("fetch", help="download what a model needs, or tokenizers"))
    inspecting = commands.add_parser("inspect", help="say what a file is, and what memory it needs")
    inspecting.add_argument("path", type=Path)
    _add_conversion(commands.add_parser("convert", help="write a GGUF or safetensors file"))
    return parser


def _settings(flags: dict[str, Any]) -> Settings:
    config = flags.pop("config")
    sdcpp_flags.apply_backend(flags)
    tables = {name: ",".join(flags[name]) for name in _TABLES if name in flags}
    settings = load_settings(flags | tables, config)
    configure_logging(settings.logs)
    return settings


def _run(command: str, **flags: Any) -> None:
    from server.cli import convert, devices, doctor, fetch, inspect
    from server.cli.serve import serve

    match command:
        case _ if flags.pop("list_devices", False):
            asyncio.run(devices.list_names())
        case "doctor":
            asyncio.run(doctor.doctor(_settings(flags)))
        case "serve":
            asyncio.run(serve(_settings(flags)))
        case "devices":
            asyncio.run(devices.list_devices(_settings(flags)))
        case "fetch":
            fetch.fetch(_settings(flags))
        case "inspect":
            inspect.inspect(**flags)
        case "convert":
            convert.convert(**flags)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the hub client is imported
    try:
        given = sys.argv[1:]
        _run(**vars(_parser().parse_args(["devices"] * (given == ["--list-devices"]) + given)))
    except (StartupError, ModelError, UnknownDeviceError) as error:
        sys.exit(f"latentd: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
