"""Matches the names of columns, however they are spelled, to request fields."""

import difflib
from dataclasses import dataclass, field
from typing import Any

from server.cli.generate.failures import UsageError
from server.cli.generate.request_fields import request_fields
from server.cli.generate.sdcpp_options import ALIASES

# The two columns that are not request fields.
KIND_COLUMN = "kind"
OUTPUT_COLUMN = "output"


@dataclass(frozen=True)
class Row:
    """A row's cells that are not empty, by field, or else why it cannot be read."""

    line: int
    cells: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def _bare(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.lower()))


class Columns:
    """The headings that a file may have. Letter case, spaces and punctuation do not count."""

    def __init__(self, ignored: list[str]) -> None:
        self._ignored = {_bare(heading) for heading in ignored if heading.strip()}
        self._fields = {KIND_COLUMN: KIND_COLUMN, "mode": KIND_COLUMN, OUTPUT_COLUMN: OUTPUT_COLUMN}
        for name in request_fields():
            long_flags = [flag for flag in ALIASES.get(name, ()) if flag.startswith("--")]
            self._fields |= {_bare(spelling): name for spelling in (name, *long_flags)}

    def field_for(self, heading: str) -> str | None:
        """Return the field that a heading names, if any."""
        return self._fields.get(_bare(heading))

    def fields_for(self, headings: list[str]) -> list[str | None]:
        """Return each heading's field: None if it is to be ignored, and "" if it is empty."""
        names: list[str | None] = []
        for heading in headings:
            if not heading.strip():
                names.append("")
            elif _bare(heading) in self._ignored:
                names.append(None)
            elif (name := self.field_for(heading)) is None:
                raise UsageError(self._unknown(heading.strip()))
            elif name in names:
                raise UsageError(f"has two columns for {name}")
            else:
                names.append(name)
        return names

    def _unknown(self, heading: str) -> str:
        close = difflib.get_close_matches(_bare(heading), self._fields, n=1, cutoff=0.75)
        guess = f" (is it {self._fields[close[0]]}?)" if close else ""
        return (
            f"has the unknown column {heading[:80]!r}{guess}. Columns are the request's flags "
            "in --help; --ignore-columns skips others"
        )
