"""The models that requests may name: the settings' own, and those of the models folder."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from pipelines.checkpoints import detection, model_folders
from pipelines.checkpoints.file_index import FileIndex, changed, pick
from pipelines.checkpoints.identify import Checkpoint
from pipelines.checkpoints.matching import missing_parts
from pipelines.errors import AdapterError, ModelError, one_line
from pipelines.tasks import NamedFile
from server.config.model_settings import ModelSettings
from server.config.settings import Settings
from server.errors import StartupError
from server.registry.served_model import PARTS, ServedModel, find_models

_OWN_SETTINGS = ModelSettings.model_fields.keys() - {"defaults", "pinned", "max_native_size"}


@dataclass(frozen=True)
class RegistryEntry:
    name: str
    title: str  # with its file's extension, as A1111's clients show it
    served: ServedModel | None = None
    error: str | None = None


@lru_cache(1024)
def _opened(file: NamedFile) -> Checkpoint | ModelError:
    try:
        return Checkpoint.open(file.path)
    except Exception as error:  # one odd file must not hide the others
        return ModelError(str(error))


@lru_cache(2**16)
def _is_part(file: NamedFile) -> bool:
    if isinstance(source := _opened(file), ModelError) or (header := source.header) is None:
        return False
    with suppress(Exception):
        if not (source.denoiser() or detection.companion_kind(header)):
            return bool(detection.encoder_architecture(header) or detection.vae(header))
    return False


class ModelRegistry:
    """The folder is read anew at each call, and a file's header again when the file changes."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._root = settings, settings.models_root
        if self._root and not self._root.is_dir():
            raise StartupError(f"{self._root}: no such folder for --models-dir")
        self._models = (
            model_folders.models_in(self._root) if self._root else FileIndex("--models-dir")
        )
        self._parts = FileIndex(
            "--models-dir", model_folders=model_folders.folders_for("parts", self._root)
        )
        self._known: dict[
            str, tuple[object, RegistryEntry]
        ] = {}  # with the files that it came from
        self._reading = threading.RLock()
        self._default = self._choose_default()
        names = {file.name for file in self._models.files()} | {self.default.name}
        for name, table in settings.models.items():
            if name not in names and not (table.model or table.diffusion_model):
                raise StartupError(f"setting models.{name}: no such model, and it names no file")

    @property
    def default(self) -> RegistryEntry:
        with self._reading:
            if (served := self._default.served) and changed(served.fingerprints):
                with suppress(
                    ModelError, StartupError, OSError
                ):  # a worker may still hold the old one
                    self._default = self._choose_default(self._default.name)
            return self._default

    def _choose_default(self, same: str | None = None) -> RegistryEntry:
        settings = self._settings
        own = settings.model_dump(include=set(_OWN_SETTINGS), exclude_none=True)
        files = self._files()
        if settings.serves_demo:
            first = next(
                (f for f in files if same in (None, f.name) and self._entry(f, []).served), None
            )
            if same and not first:
                raise ModelError(f"{same} cannot be used")
        elif settings.model and not Path(settings.model).expanduser().exists():
            first = next((f for f in files if settings.model in (f.name, _title(f))), None)
        else:
            first = None
        if first:
            own.pop("model", None)
            return RegistryEntry(first.name, _title(first), self._offer(first, own))
        served = find_models(self._completed(settings))
        name = served.model.name
        if table := settings.models.get(name):
            served = self._offer(NamedFile(name, Path()), own | table.model_dump(exclude_none=True))
        return RegistryEntry(name, name, served)

    def _files(self) -> list[NamedFile]:
        """A model that only the settings describe has an empty path."""
        found = {
            file.name: file for file in self._models.files(broken_links=True) if not _is_part(file)
        }
        for name, table in self._settings.models.items():
            if table.model or table.diffusion_model:
                found[name] = NamedFile(name, Path())
        return list(found.values())

    def _loose_parts(self) -> list[NamedFile]:
        files = (*self._parts.files(), *self._models.files())
        return [file for file in files if _is_part(file)]

    def _located(self, given: str) -> str:
        """A name or a path in the models folder, else what `--model` would take."""
        if self._root and (self._root / given).exists():
            return str(self._root / given)
        files = (*self._parts.files(), *self._models.files())
        return next((str(f.path) for f in files if given in (f.name, _title(f))), given)

    def _completed(self, settings: Settings) -> Settings:
        """With the parts that its files lack, where the models folder has them."""
        given = {k: v for k in ("model", *PARTS) if (v := getattr(settings, k))}
        paths = {slot: Path(self._located(source)) for slot, source in given.items()}
        if not self._root or settings.serves_demo:
            return settings
        located = {slot: str(path) for slot, path in paths.items() if path.exists()}
        if len(located) == len(paths):
            apart = {slot: Checkpoint.open(path) for slot, path in paths.items()}
            main = apart.pop("model", None) or apart["diffusion_model"]
            loose = [s for s in map(_opened, self._loose_parts()) if isinstance(s, Checkpoint)]
            located |= {k: str(v.path) for k, v in missing_parts(main, apart, loose).items()}
        return settings.model_copy(update=located)

    def _offer(
        self, file: NamedFile, overrides: dict[str, object], lazy: bool = False
    ) -> ServedModel:
        table = self._settings.models.get(file.name, ModelSettings())
        own = dict.fromkeys(_OWN_SETTINGS) | {"model": str(file.path) if file.path.name else None}
        own |= table.model_dump(exclude_none=True) | overrides
        own.pop("defaults"), own.pop("pinned")
        served = find_models(self._completed(self._settings.model_copy(update=own)), lazy)
        return replace(served, model=replace(served.model, name=file.name), table=table)

    def _read(self, file: NamedFile) -> RegistryEntry:
        try:
            return RegistryEntry(file.name, _title(file), self._offer(file, {}, lazy=True))
        except Exception as error:  # one odd file must not hide the others
            reason = one_line(error).removeprefix(f"{file.path}: ")
            return RegistryEntry(
                file.name, _title(file), error=reason.replace(f"{self._root}/", "")
            )

    def _entry(self, file: NamedFile, loose: list[NamedFile]) -> RegistryEntry:
        with self._reading:
            origin, known = self._known.get(file.name, (None, None))
            # The files of one that only the settings describe may turn up at any time.
            current = known and (
                not changed(known.served.fingerprints) if known.served else file.path.name
            )
            if known and current and origin == (file, loose):
                return known
            listed = self._read(file)
            # Another file in the folder is no reason to load a model again.
            if (
                known
                and known.served
                and listed.served
                and known.served.fingerprints == listed.served.fingerprints
            ):
                listed = known
            self._known[file.name] = (file, loose), listed
            return listed

    def listing(self) -> Iterator[RegistryEntry]:
        """The default comes first."""
        yield (default := self.default)
        loose = self._loose_parts()
        yield from (self._entry(file, loose) for file in self._files() if file.name != default.name)

    def find(self, given: str | None) -> RegistryEntry:
        if given in (None, (default := self.default).name, default.title):
            return default
        files = {file.name: file for file in self._files()}
        files.setdefault(default.name, NamedFile(default.name, Path()))
        file = pick(list(files.values()), given)
        listed = default if file.name == default.name else self._entry(file, self._loose_parts())
        if listed.error:
            raise AdapterError(f"{listed.name!r} cannot be used: {listed.error}")
        return listed


def _title(file: NamedFile) -> str:
    bare = file.path.is_dir() or file.name.endswith(file.path.suffix)
    return file.name if bare else file.name + file.path.suffix
