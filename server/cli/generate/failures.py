"""The errors that end `latentd generate`, and its exit codes."""

EXIT_OK = 0
EXIT_FAILED = 1  # at least one image is missing
EXIT_USAGE = 2  # the flags or the file of rows are wrong, so nothing was generated


class UsageError(Exception):
    """The flags, the file of rows or the output path cannot be used."""


class ServerError(Exception):
    """The server at `--url` cannot serve any request, so the remaining images are not tried."""
