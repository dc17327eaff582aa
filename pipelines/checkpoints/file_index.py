"""The files that requests may name. They are looked for anew each time, so new ones just appear."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipelines.checkpoints.diffusers_folder import weight_files
from pipelines.checkpoints.hub import SUFFIXES
from pipelines.errors import AdapterError
from pipelines.tasks import NamedFile

Fingerprints = dict[Path, tuple[int, int]]

_NAMES_SHOWN = 20
_UNLISTED = re.compile(r"\.|.*-(?!00001)[0-9]{5}-of-[0-9]{5}\.")  # hidden files, and later shards


def _walk(root: Path, skipped: Collection[str] = ()) -> Iterator[tuple[str, Path]]:
    seen = set()
    for top, folders, names in os.walk(root, followlinks=True):
        here = Path(top)
        inside = here.relative_to(root)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if here == root:
            folders[:] = [name for name in folders if name.lower() not in skipped]
        if here.resolve() in seen:  # a link back up
            folders.clear()
        elif here != root and "model_index.json" in names:
            folders.clear()
            yield inside.as_posix(), here
        elif here != root and "config.json" in names and weight_files(names):
            yield inside.as_posix(), here
        else:
            for name in sorted(names):
                if name.lower().endswith(SUFFIXES) and not _UNLISTED.match(name):
                    peft = name.startswith("adapter_model.") and here != root
                    yield (inside if peft else inside / Path(name).stem).as_posix(), here / name
        seen.add(here.resolve())


def fingerprint(path: Path) -> tuple[int, int]:
    """Of a folder's files, or a file's shards. What cannot be reached counts as nothing."""
    paths = [path]
    if path.is_dir():
        paths = [Path(top, name) for top, _, names in os.walk(path) for name in names]
    elif "-00001-of-" in path.name:
        paths = list(path.parent.glob(glob.escape(path.name).replace("-00001-of-", "-*-of-")))
    stats = []
    for each in paths:
        with suppress(OSError):
            stats.append(each.stat())
    return max((stat.st_mtime_ns for stat in stats), default=0), sum(stat.st_size for stat in stats)


@dataclass(frozen=True)
class FileIndex:
    setting: str  # the flag that fills it
    folders: tuple[Path, ...] = ()
    singles: tuple[tuple[str, Path], ...] = ()
    model_folders: tuple[
        tuple[Path, tuple[str, ...]], ...
    ] = ()  # a folder, and the children that count
    skipped: Collection[str] = ()  # children of `folders`

    def __bool__(self) -> bool:
        return bool(self.folders or self.singles or self.model_folders)

    def _listed(self) -> Iterator[tuple[str, Path, str]]:
        """With the name of its shelf, or nothing for a loose one."""
        yield from ((name, path, "") for name, path in self.singles)
        for parent, names in self.model_folders:
            with suppress(OSError):
                for shelf in sorted(
                    each for each in parent.iterdir() if each.name.lower() in names
                ):
                    yield from ((name, path, shelf.name) for name, path in _walk(shelf))
        for folder in self.folders:
            yield from ((name, path, "") for name, path in _walk(folder, self.skipped))

    def files(self, broken_links: bool = False) -> list[NamedFile]:
        """A name is the file's path in its folder, with its shelf or extension only if need be."""
        listed = [each for each in self._listed() if broken_links or each[1].exists()]
        model_folders = Counter(name for name, _ in {(name, shelf) for name, _, shelf in listed})
        found: dict[str, NamedFile] = {}
        for name, path, shelf in sorted(listed, key=lambda each: each[1].suffix != ".safetensors"):
            name = f"{shelf}/{name}" if shelf and model_folders[name] > 1 else name
            for spelt in (name, name + path.suffix):
                if (
                    found.setdefault(spelt, NamedFile(spelt, path, fingerprint(path))).path.suffix
                    == path.suffix
                ):
                    break
        return sorted(found.values(), key=lambda file: file.name)

    def find(self, given: str | None) -> NamedFile:
        if not (files := self.files()):
            raise AdapterError(f"the server has none; it takes them from {self.setting}")
        return pick(files, given)


def pick(files: list[NamedFile], given: str | None) -> NamedFile:
    """In any letter case, with or without folders and extension. None means the only one."""
    spelt = (given or "").replace("\\", "/")
    bare = spelt.rpartition(".")[0] if spelt.lower().endswith(SUFFIXES) else spelt
    for matches in (
        [file for file in files if given is None or file.name == spelt],
        [file for file in files if file.name == bare],
        [file for file in files if file.name.casefold() == bare.casefold()],
        [file for file in files if file.name.casefold().endswith(f"/{bare.casefold()}")],
    ):
        if len(matches) == 1:
            return matches[0]
        files = matches or files
    more = f" and {len(files) - _NAMES_SHOWN} more" if len(files) > _NAMES_SHOWN else ""
    names = ", ".join(ascii(file.name) for file in files[:_NAMES_SHOWN])
    raise AdapterError(f"must be one of: {names}{more}")


def changed(fingerprints: Fingerprints) -> Path | None:
    return next((path for path, then in fingerprints.items() if fingerprint(path) != then), None)
