"""The subcommands of `latentd`, other than `serve`."""
