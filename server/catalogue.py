"""The models that requests may name: the settings' own, and those of the models folder."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from pipelines.catalog import shelves
from pipelines.catalog.configs import denoisers, encoders, vaes
from pipelines.catalog.errors import AdapterError, ModelError, one_line
from pipelines.catalog.identify import Source
from pipelines.catalog.library import Library, pick
from pipelines.catalog.matching import missing_parts
from pipelines.catalog.tasks import NamedFile
from server.model_settings import ModelSettings
from server.offers import PARTS, Offer, find_models
from server.settings import Settings, StartupError

_OWN_SETTINGS = ModelSettings.model_fields.keys() - {"defaults", "pinned", "max_native_size"}


@dataclass(frozen=True)
class Listed:
    name: str
    title: str  # with its file's extension, as A1111's clients show it
    offer: Offer | None = None
    error: str | None = None


@lru_cache(1024)
def _opened(file: NamedFile) -> Source | ModelError:
    try:
        return Source.open(file.path)
    except (ModelError, OSError) as error:
        return ModelError(str(error))


def _is_part(source: Source | ModelError) -> bool:
    if isinstance(source, ModelError) or (header := source.header) is None:
        return False
    with suppress(ModelError):
        if not (source.denoiser() or denoisers.companion_kind(header)):
            return bool(encoders.encoder_kind(header) or vaes.vae(header))
    return False


class Catalogue:
    """The folder is read anew at each call, and a file's header again when the file changes."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._root = settings, settings.models_root
        if self._root and not self._root.is_dir():
            raise StartupError(f"{self._root}: no such folder for --models-dir")
        self._models = shelves.models_in(self._root) if self._root else Library("--models-dir")
        self._parts = Library("--models-dir", shelves=shelves.shelves_for("parts", self._root))
        self._known: dict[str, tuple[object, Listed]] = {}  # with the files that it came from
        self._reading = threading.RLock()
        self.default = self._choose_default()
        names = {file.name for file in self._models.files()} | {self.default.name}
        for name, table in settings.models.items():
            if name not in names and not (table.model or table.diffusion_model):
                raise StartupError(f"setting models.{name}: no such model, and it names no file")

    def _choose_default(self) -> Listed:
        settings = self._settings
        own = settings.model_dump(include=set(_OWN_SETTINGS), exclude_none=True)
        files = self._files()
        if settings.serves_demo:
            first = next((f for f in files if self._entry(f, {}).offer), None)
        elif settings.model and not Path(settings.model).expanduser().exists():
            first = next((f for f in files if settings.model in (f.name, _title(f))), None)
        else:
            first = None
        if first:
            own.pop("model", None)
            return Listed(first.name, _title(first), self._offer(first, own))
        offer = find_models(self._completed(settings))
        name = offer.model.name
        if table := settings.models.get(name):
            offer = self._offer(NamedFile(name, Path()), own | table.model_dump(exclude_none=True))
        return Listed(name, name, offer)

    def _files(self) -> list[NamedFile]:
        """A model that only the settings describe has an empty path."""
        found = {file.name: file for file in self._models.files() if not _is_part(_opened(file))}
        for name, table in self._settings.models.items():
            if table.model or table.diffusion_model:
                found[name] = NamedFile(name, Path())
        return list(found.values())

    def _loose_parts(self) -> list[NamedFile]:
        files = (*self._parts.files(), *self._models.files())
        return [file for file in files if _is_part(_opened(file))]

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
            apart = {slot: Source.open(path) for slot, path in paths.items()}
            main = apart.pop("model", None) or apart["diffusion_model"]
            loose = [s for s in map(_opened, self._loose_parts()) if isinstance(s, Source)]
            located |= {k: str(v.path) for k, v in missing_parts(main, apart, loose).items()}
        return settings.model_copy(update=located)

    def _offer(self, file: NamedFile, overrides: dict[str, object], lazy: bool = False) -> Offer:
        table = self._settings.models.get(file.name, ModelSettings())
        own = dict.fromkeys(_OWN_SETTINGS) | {"model": str(file.path) if file.path.name else None}
        own |= table.model_dump(exclude_none=True) | overrides
        own.pop("defaults"), own.pop("pinned")
        offer = find_models(self._completed(self._settings.model_copy(update=own)), lazy)
        return replace(offer, model=replace(offer.model, name=file.name), table=table)

    def _entry(self, file: NamedFile, origin: object) -> Listed:
        with self._reading:
            if self._known.get(file.name, (None,))[0] != (origin := (file, origin)):
                try:
                    listed = Listed(file.name, _title(file), self._offer(file, {}, lazy=True))
                except (ModelError, StartupError, OSError) as error:
                    reason = one_line(error).removeprefix(f"{file.path}: ")
                    reason = reason.replace(f"{self._root}/", "") if self._root else reason
                    listed = Listed(file.name, _title(file), error=reason)
                self._known[file.name] = origin, listed
            return self._known[file.name][1]

    def _current(self, file: NamedFile, loose: list[NamedFile]) -> Listed:
        if file.name == self.default.name:
            return self.default
        earlier = self._known.get(file.name)
        listed = self._entry(file, loose)
        # Another file in the folder is no reason to load a model again.
        if earlier and earlier[1].offer and listed.offer:
            same = earlier[1].offer.identity == listed.offer.identity
            self._known[file.name] = (file, loose), (listed := earlier[1] if same else listed)
        return listed

    def listing(self) -> Iterator[Listed]:
        """The default comes first."""
        yield self.default
        loose = self._loose_parts()
        yield from (self._current(f, loose) for f in self._files() if f.name != self.default.name)

    def find(self, given: str | None) -> Listed:
        if given in (None, self.default.name, self.default.title):
            return self.default
        files = {file.name: file for file in self._files()}
        files.setdefault(self.default.name, NamedFile(self.default.name, Path()))
        listed = self._current(pick(list(files.values()), given), self._loose_parts())
        if listed.error:
            raise AdapterError(f"{listed.name!r} cannot be used: {listed.error}")
        return listed


def _title(file: NamedFile) -> str:
    bare = file.path.is_dir() or file.name.endswith(file.path.suffix)
    return file.name if bare else file.name + file.path.suffix
