"""The `latentd` command and its subcommands."""

from server.cli.parser import main

__all__ = ["main"]
