"""The warning that every use of an old name raises."""

import warnings


class LegacyNameWarning(DeprecationWarning):
    """A name from release 1 was used. The message gives the current one."""


def warn_renamed(old: str, new: str, stacklevel: int = 2) -> None:
    """Warn that `old` is now `new`. `stacklevel` counts from the caller, as in `warnings.warn`."""
    # The tests filter on the first words, because PYTHONWARNINGS cannot name a class of ours.
    message = f"Release 1's name {old} is deprecated: use {new}"
    warnings.warn(message, LegacyNameWarning, stacklevel + 1)
