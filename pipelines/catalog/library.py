"""The files that requests may name. They are looked for anew each time, so new ones just appear."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipelines.catalog.errors import AdapterError
from pipelines.catalog.folders import weight_files
from pipelines.catalog.hub import SUFFIXES
from pipelines.catalog.tasks import NamedFile

_NAMES_SHOWN = 20


def _walk(root: Path) -> Iterator[tuple[str, Path]]:
    seen = set()
    for top, folders, names in os.walk(root, followlinks=True):
        here = Path(top)
        inside = here.relative_to(root)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if here.resolve() in seen:  # a link back up
            folders.clear()
        elif here != root and "config.json" in names and weight_files(names):
            yield inside.as_posix(), here
        else:
            for name in sorted(names):
                if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                    peft = name.startswith("adapter_model.") and here != root
                    yield (inside if peft else inside / Path(name).stem).as_posix(), here / name
        seen.add(here.resolve())


def _stamp(path: Path) -> tuple[int, int]:
    stats = [each.stat() for each in (path.iterdir() if path.is_dir() else [path])]
    return max(stat.st_mtime_ns for stat in stats), sum(stat.st_size for stat in stats)


@dataclass(frozen=True)
class Library:
    setting: str  # the flag that fills it
    folders: tuple[Path, ...] = ()
    singles: tuple[tuple[str, Path], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.folders or self.singles)

    def files(self) -> list[NamedFile]:
        """A name is the file's path in its folder, without the extension."""
        found: dict[str, NamedFile] = {}
        listed = [*self.singles, *(each for folder in self.folders for each in _walk(folder))]
        for name, path in sorted(listed, key=lambda each: each[1].suffix != ".safetensors"):
            with suppress(OSError):  # a broken link, or a file that has just gone
                found.setdefault(name, NamedFile(name, path, _stamp(path)))
        return sorted(found.values(), key=lambda file: file.name)

    def find(self, given: str | None) -> NamedFile:
        """In any letter case, with or without folders and extension. None means the only one."""
        files = self.files()
        spelt = (given or "").replace("\\", "/")
        bare = spelt.rpartition(".")[0] if spelt.lower().endswith(SUFFIXES) else spelt
        for matches in (
            [file for file in files if given is None or file.name in (spelt, bare)],
            [file for file in files if file.name.casefold() == bare.casefold()],
            [file for file in files if file.name.casefold().endswith(f"/{bare.casefold()}")],
        ):
            if len(matches) == 1:
                return matches[0]
            files = matches or files
        if not files:
            raise AdapterError(f"the server has none; it takes them from {self.setting}")
        more = f" and {len(files) - _NAMES_SHOWN} more" if len(files) > _NAMES_SHOWN else ""
        names = ", ".join(ascii(file.name) for file in files[:_NAMES_SHOWN])
        raise AdapterError(f"must be one of: {names}{more}")
