"""Lists the files that requests may name. Folders are read on each use, so new files appear."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipelines.checkpoints.diffusers_folder import weight_files
from pipelines.checkpoints.hub import SUFFIXES
from pipelines.errors import AdapterError
from pipelines.tasks import NamedFile

Fingerprints = dict[Path, tuple[int, int]]
# Each a parent folder, and the lower-case names of the children to search.
ModelFolders = tuple[tuple[Path, tuple[str, ...]], ...]

_NAMES_SHOWN = 20
_LATER_SHARD = re.compile(r"-(?!00001)[0-9]{5}-of-[0-9]{5}\.")


class _Candidate(NamedTuple):
    """A file under its shortest name, which another may have too."""

    name: str
    path: Path
    model_folder: str = ""  # such as "Lora", if it was found in one


def _is_listed(file_name: str) -> bool:
    is_hidden = file_name.startswith(".")
    is_weights = file_name.lower().endswith(SUFFIXES)
    return is_weights and not is_hidden and not _LATER_SHARD.search(file_name)


def _walk(root: Path, skipped: Collection[str] = ()) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each weights file or diffusers folder below `root`."""
    visited = set()
    for top, subfolders, file_names in os.walk(root, followlinks=True):
        folder = Path(top)
        if folder.resolve() in visited:  # by way of a link
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        relative = folder.relative_to(root)
        is_root = folder == root
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if is_root:
            subfolders[:] = [name for name in subfolders if name.lower() not in skipped]

        if not is_root and "model_index.json" in file_names:  # a whole pipeline
            subfolders.clear()
            yield relative.as_posix(), folder
        elif not is_root and "config.json" in file_names and weight_files(file_names):
            yield relative.as_posix(), folder
        else:
            for file_name in filter(_is_listed, sorted(file_names)):
                # PEFT gives every adapter's file the same name, so its folder's is used.
                is_peft = not is_root and file_name.startswith("adapter_model.")
                name = relative if is_peft else relative / Path(file_name).stem
                yield name.as_posix(), folder / file_name


def fingerprint(path: Path) -> tuple[int, int]:
    """Return the latest modification time and total size of a file, its shards or a folder.

    Files that cannot be reached are left out.
    """
    paths = [path]
    if path.is_dir():
        paths = [Path(top, name) for top, _, names in os.walk(path) for name in names]
    elif "-00001-of-" in path.name:
        paths = list(path.parent.glob(glob.escape(path.name).replace("-00001-of-", "-*-of-")))
    stats = []
    for each in paths:
        with suppress(OSError):
            stats.append(each.stat())
    modified = max((stat.st_mtime_ns for stat in stats), default=0)
    return modified, sum(stat.st_size for stat in stats)


def changed(fingerprints: Fingerprints) -> Path | None:
    """Return the first path that no longer has its fingerprint, if there is one."""
    for path, expected in fingerprints.items():
        if fingerprint(path) != expected:
            return path
    return None


@dataclass(frozen=True)
class FileIndex:
    """Where files of one kind, such as LoRAs, are looked for."""

    setting: str  # the flag that fills it, for messages
    folders: tuple[Path, ...] = ()
    single_files: tuple[tuple[str, Path], ...] = ()  # each with its name
    model_folders: ModelFolders = ()
    skipped: Collection[str] = ()  # children of `folders`, in lower case

    def __bool__(self) -> bool:
        return bool(self.folders or self.single_files or self.model_folders)

    def files(self, broken_links: bool = False) -> list[NamedFile]:
        """Return the files that are there now, sorted by name.

        A name is the path within its folder. The model folder or the extension is added only to
        tell two files apart, and a safetensors file keeps the short name.
        """
        candidates = [each for each in self._candidates() if broken_links or each.path.exists()]
        candidates.sort(key=lambda each: each.path.suffix != ".safetensors")
        folders_by_name = defaultdict(set)
        for candidate in candidates:
            folders_by_name[candidate.name].add(candidate.model_folder)
        found: dict[str, NamedFile] = {}
        for name, path, model_folder in candidates:
            if model_folder and len(folders_by_name[name]) > 1:
                name = f"{model_folder}/{name}"
            if name in found and found[name].path.suffix != path.suffix:
                name += path.suffix
            if name not in found:
                found[name] = NamedFile(name, path, fingerprint(path))
        return sorted(found.values(), key=lambda file: file.name)

    def find(self, given: str | None) -> NamedFile:
        """Return the file that a request names, as `pick` does."""
        files = self.files()
        if not files:
            raise AdapterError(f"the server has none; it takes them from {self.setting}")
        return pick(files, given)

    def _candidates(self) -> Iterator[_Candidate]:
        for name, path in self.single_files:
            yield _Candidate(name, path)
        for parent, wanted in self.model_folders:
            with suppress(OSError):
                children = [child for child in parent.iterdir() if child.name.lower() in wanted]
                for child in sorted(children):
                    for name, path in _walk(child):
                        yield _Candidate(name, path, child.name)
        for folder in self.folders:
            for name, path in _walk(folder, self.skipped):
                yield _Candidate(name, path)


def pick(files: list[NamedFile], given: str | None) -> NamedFile:
    """Return the one file that a name means, or raise `AdapterError` listing the choices.

    The name may be in any letter case, with or without its folders and extension. None means the
    only file.
    """
    name = (given or "").replace("\\", "/")
    stem = name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name
    from_strict_to_loose = (
        [file for file in files if given is None or file.name == name],
        [file for file in files if file.name == stem],
        [file for file in files if file.name.casefold() == stem.casefold()],
        [file for file in files if file.name.casefold().endswith(f"/{stem.casefold()}")],
    )
    choices = files
    for matches in from_strict_to_loose:
        if len(matches) == 1:
            return matches[0]
        choices = matches or choices
    shown = ", ".join(ascii(file.name) for file in choices[:_NAMES_SHOWN])
    more = f" and {len(choices) - _NAMES_SHOWN} more" if len(choices) > _NAMES_SHOWN else ""
    raise AdapterError(f"must be one of: {shown}{more}")
