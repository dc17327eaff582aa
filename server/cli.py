"""The `latentd` command."""

import argparse
import asyncio
import os
import sys
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from devices.device import UnknownDeviceError
from pipelines.catalog.errors import ModelError
from server import VERSION
from server.logs import configure_logging
from server.settings import Settings, StartupError, load_settings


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
        elif name in ("device", "place"):
            options["action"] = "append"
        elif choices := [
            c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)
        ]:
            options["choices"] = choices
        parser.add_argument(f"--{name.replace('_', '-')}", **options)
    parser.add_argument(
        "--config",
        type=Path,
        default=os.environ.get("LATENTD_CONFIG") or None,
        help="a TOML file of settings",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="latentd", description="An image-generation server.")
    parser.add_argument("--version", action="version", version=f"latentd {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_settings(commands.add_parser("serve", help="serve a model over HTTP"))
    _add_settings(commands.add_parser("devices", help="list devices, and what would sit on each"))
    return parser


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the hub client is imported
    from server.listing import list_devices
    from server.serving import serve

    flags = vars(_parser().parse_args())
    command, config = (
        {"serve": serve, "devices": list_devices}[flags.pop("command")],
        flags.pop("config"),
    )
    if "place" in flags:
        flags["place"] = ",".join(flags["place"])
    try:
        settings = load_settings(flags, config)
        configure_logging(settings.log_level)
        asyncio.run(command(settings))
    except (StartupError, ModelError, UnknownDeviceError) as error:
        sys.exit(f"latentd: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
