"""Reads the file of `--from`: a table, JSON Lines, or a prompt on each line."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from server.cli.generate.columns import Columns, Row
from server.cli.generate.csv_rows import looks_like_header, read_table
from server.cli.generate.failures import UsageError

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")


def read_text(source: str, encoding: str | None) -> str:
    """Return a file's text, or standard input's for `-`, with every line ending as a newline."""
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        text = data.decode(encoding or json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32
    except OSError as error:
        raise UsageError(f"{source}: {error.strerror}") from None
    except LookupError:
        raise UsageError(f"--encoding: there is no encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{source} line {line} is not {error.encoding} text. Save the file as UTF-8, "
            "or name its encoding, such as --encoding cp1252"
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_rows(source: str, encoding: str | None, ignored_columns: list[str]) -> list[Row]:
    """Return a file's rows, without the empty ones. Its extension or first line gives its form."""
    suffix = Path(source).suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        raise UsageError(f"{source} is a workbook; export the sheet as CSV")
    lines = read_text(source, encoding).split("\n")
    first = next((line.strip() for line in lines if line.strip()), "")
    columns = Columns(ignored_columns)
    try:
        if suffix in _JSON_SUFFIXES or first.startswith('{"'):
            if first.startswith("[") or first == "{":
                raise UsageError("must be JSON Lines: a whole object on each line, in no array")
            rows = list(_read_json_lines(lines, columns))
        elif suffix in _TABLE_SUFFIXES or looks_like_header(first, columns):
            rows = list(read_table(lines, columns))
        else:
            rows = [Row(number, {"prompt": line}) for number, line in _numbered(lines)]
    except UsageError as error:
        raise UsageError(f"{source} {error}") from None
    if not rows:
        raise UsageError(f"{source} has no rows")
    return rows


def _numbered(lines: list[str]) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _read_json_lines(lines: list[str], columns: Columns) -> Iterator[Row]:
    for number, line in _numbered(lines):
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise UsageError("must be a JSON object")
            names = columns.fields_for(list(record))
        except (ValueError, RecursionError) as error:
            yield Row(number, error=f"is not valid JSON ({getattr(error, 'msg', error)})")
        except UsageError as error:
            yield Row(number, error=str(error))
        else:
            pairs = zip(names, record.values(), strict=True)
            yield Row(number, {name: value for name, value in pairs if name})
