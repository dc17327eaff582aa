"""Reads ComfyUI's `extra_model_paths.yaml`, which names more folders for each kind of file."""

import logging
from functools import lru_cache
from os.path import expandvars, normpath
from pathlib import Path

from pipelines.errors import ModelError
from pipelines.formats.config_file import read_yaml

log = logging.getLogger(__name__)

FILE_NAME = "extra_model_paths.yaml"


@lru_cache(8)
def extra_paths(config: Path, version: object = None) -> list[tuple[str, Path]]:
    """Return each folder, after ComfyUI's name for its kind. A new `version` is read anew."""
    try:
        sections = read_yaml(config)
    except ModelError as error:
        log.warning("%s; its folders are not searched", error)
        return []
    folders = []
    for section in sections.values():
        if not isinstance(section, dict):
            continue
        entries = {str(key): text for key, text in section.items() if isinstance(text, str)}
        try:
            base = config.parent / Path(expandvars(entries.pop("base_path", ""))).expanduser()
        except (RuntimeError, ValueError) as error:
            log.warning("%s: a base_path is skipped (%s)", config, error)
            continue
        for kind, text in entries.items():
            lines = [line.strip() for line in text.splitlines() if "\0" not in line]
            folders += [(kind, Path(normpath(base / line))) for line in lines if line]
    return folders
