"""Reads a table as spreadsheets export it: with commas, semicolons or tabs, and a header."""

import csv
import re
from collections.abc import Iterator

from server.cli.generate.columns import Columns, Row
from server.cli.generate.failures import UsageError

_DELIMITERS = "\t;,"
_NO_DELIMITER = "\x1f"  # for a file of one column, whose cells may hold any of the others
_EXCEL_DIRECTIVE = re.compile(r'"?sep=(.)"?', re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#(N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!|NAME\?)")


def looks_like_header(line: str, columns: Columns) -> bool:
    """Return whether a text file's first line names columns, as Excel's "Unicode Text" has it."""
    fields = [columns.field_for(cell) for cell in line.split(_delimiter_of(line))]
    return "prompt" in fields or ("\t" in line and any(fields))


def _delimiter_of(header: str) -> str:
    """Return the delimiter that a header uses. Unlike a prompt, no field's name holds one."""
    unquoted = re.sub(r'"[^"]*"', "", header)
    return next((each for each in _DELIMITERS if each in unquoted), _NO_DELIMITER)


def read_table(lines: list[str], columns: Columns) -> Iterator[Row]:
    """Yield the rows below the header. A header that cannot be used raises `UsageError`."""
    start = next((index for index, line in enumerate(lines) if line.strip(' ",;\t')), None)
    if start is None:
        return
    delimiter = _delimiter_of(lines[start])
    if directive := _EXCEL_DIRECTIVE.fullmatch(lines[start]):
        delimiter = directive[1]
        start += 1
    names = None
    for line, cells in _records(lines, start, delimiter):
        if names is None:
            names = _read_header(line, cells or [lines[line - 1]], columns)
        elif cells is None:
            yield Row(line, error="has a quote that is not closed, or not doubled inside quotes")
        else:
            yield _row(line, names, cells)


def _records(
    lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each record that is not empty, with its first line's number. None is a broken one.

    Each record gets a new reader, so that a stray quote cannot swallow the rows after it.
    """
    while start < len(lines):
        rest = (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells: list[str] | None = [cell.strip() for cell in next(reader)]
            length = reader.line_num
        except csv.Error:
            # In one column, `"Open" on a sign` was typed by hand and means what it says.
            is_literal = delimiter == _NO_DELIMITER and lines[start].count('"') % 2 == 0
            cells = [lines[start].strip()] if is_literal else None
            length = 1
        if cells is None or any(cell.strip(_DELIMITERS) for cell in cells):
            yield start + 1, cells
        start += length


def _read_header(line: int, headings: list[str], columns: Columns) -> list[str | None]:
    if not any(map(columns.field_for, headings)):
        raise UsageError(
            f"line {line} must name the columns, such as prompt,seed, but starts with "
            f"{headings[0][:40]!r}. For a prompt on each line and no header, use a .txt file"
        )
    try:
        return columns.fields_for(headings)
    except UsageError as error:
        raise UsageError(f"line {line} {error}") from None


def _row(line: int, names: list[str | None], cells: list[str]) -> Row:
    filled = {}
    for index, cell in enumerate(cells):
        name = names[index] if index < len(names) else ""
        if name is None or not cell:
            continue
        if not name:
            problem = f"has {cell[:40]!r} in column {index + 1}, which has no name"
            return Row(line, error=f"{problem}; a cell that holds the delimiter needs quotes")
        if _FORMULA_ERROR.fullmatch(cell):
            return Row(line, error=f"{name}: holds the spreadsheet's error {cell}")
        filled[name] = cell
    return Row(line, filled)
