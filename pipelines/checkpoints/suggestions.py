"""Words the message for a name that matches no file."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

_SUGGESTIONS = 3
_LONGEST_NAME = 120  # a client's may be of any length


def quoted(names: Iterable[str]) -> str:
    """Return names for a message. Only characters that cannot be printed are escaped."""
    return ", ".join(repr(name[:_LONGEST_NAME]) for name in names)


def nearest_names(given: str, names: Collection[str]) -> list[str]:
    """Return the few names that most resemble `given`, whatever their folders and letter case."""

    def plain(name: str) -> str:
        return name.rpartition("/")[2][:_LONGEST_NAME].casefold()

    by_plain_name = {plain(name): name for name in names}
    matches = get_close_matches(plain(given), by_plain_name, _SUGGESTIONS, cutoff=0.5)
    return [by_plain_name[match] for match in matches]


def suggested_names(given: str, names: Collection[str]) -> list[str]:
    """Return the names that `not_found` shows: the nearest, or else the first few."""
    return nearest_names(given, names) or sorted(names)[:_SUGGESTIONS]


def not_found(kind: str, given: str, names: Collection[str]) -> str:
    """Say that no `kind`, such as "LoRA", has the given name, and suggest some of `names`."""
    message = f"no {kind} is named {quoted([given])}"
    is_path = ".." in given.split("/")  # not a typo: its sender needs to see what names look like
    if not is_path and (nearest := nearest_names(given, names)):
        return f"{message}; the nearest: {quoted(nearest)}"
    if not names:
        return message
    more = f" and {len(names) - _SUGGESTIONS} more" if len(names) > _SUGGESTIONS else ""
    return f"{message}; it must be one of: {quoted(sorted(names)[:_SUGGESTIONS])}{more}"
