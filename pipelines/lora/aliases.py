"""Finds a LoRA by its alias: the name that its trainer saved in it, which A1111 puts in prompts."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

from pipelines.checkpoints.file_index import FileIndex, matching_names
from pipelines.checkpoints.suggestions import quoted
from pipelines.errors import AdapterError
from pipelines.formats.safetensors_file import read_header_bytes
from pipelines.tasks import NamedFile

_CACHED_ALIASES = 2**16
_ALIAS = re.compile(rb'"ss_output_name"\s*:\s*("(?:[^"\\]|\\.){1,500}")')

# By the name that was given: the file, or why there is none.
Lookups = Mapping[str, NamedFile | str]
_LOOKUPS: ContextVar[Lookups | None] = ContextVar("lora_lookups", default=None)


@lru_cache(_CACHED_ALIASES)
def _read_alias(file: NamedFile) -> str | None:
    """Search a safetensors header for the alias. Parsing thousands of them would take minutes."""
    if file.path.suffix.lower() != ".safetensors":
        return None
    try:
        with file.path.open("rb") as stream:
            match = _ALIAS.search(read_header_bytes(stream))
        return str(json.loads(match[1])) if match else None
    except (OSError, ValueError):  # a damaged file has no alias
        return None


def find_lora(index: FileIndex, given: str) -> NamedFile:
    """Return the LoRA with this name, or else with this alias. Raise `AdapterError` for neither."""
    known = (_LOOKUPS.get() or {}).get(given)
    if isinstance(known, str):
        raise AdapterError(known)
    if known:
        return known
    if not matching_names(index.paths(), given):
        files = [file for file in index.files() if _read_alias(file) == given]
        if len(files) > 1:
            names = quoted(file.name for file in files[:3])
            raise AdapterError(f"{len(files)} LoRAs have the alias {given!r}, such as {names}")
        if files:
            return files[0]
    return index.find(given, "LoRA")


def look_up(index: FileIndex, names: Iterable[str]) -> Lookups:
    """Find some LoRAs ahead of their use. A name that no file has takes a search of all headers."""
    lookups: dict[str, NamedFile | str] = {}
    for name in names:
        try:
            lookups[name] = find_lora(index, name)
        except AdapterError as error:
            lookups[name] = str(error)
    return lookups


@contextmanager
def using(lookups: Lookups) -> Iterator[None]:
    """Have `find_lora` answer from earlier lookups, in this context and its copies."""
    token = _LOOKUPS.set(lookups)
    try:
        yield
    finally:
        _LOOKUPS.reset(token)
