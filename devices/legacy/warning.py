"""The warning that every use of an old name raises."""

import warnings


class LegacyNameWarning(DeprecationWarning):
    """A name from release 1 was used. The message gives the current one."""


def warn_renamed(old: str, new: str, stacklevel: int = 2) -> None:
    """Warn that `old` is now `new`. `stacklevel` counts from the caller, as in `warnings.warn`."""
    warnings.warn(f"{old} is deprecated: use {new}", LegacyNameWarning, stacklevel + 1)
