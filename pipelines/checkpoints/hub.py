"""Turns what a person wrote after `--model` into a local path, downloading if need be."""

import re
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants

from pipelines.checkpoints.diffusers_folder import weight_files
from pipelines.errors import ModelError, one_line
from pipelines.families.registry import TOKENIZER_REPOSITORIES
from pipelines.formats.reader import shard_names, shards_of
from pipelines.text.tokenizers import FOLDER_FILES

SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+))?", re.ASCII)
_ENDINGS = ("", "_2", "_3")
_SMALL_FILES = (
    "scheduler/scheduler_config.json",
    *(f"tokenizer{end}/{name}" for end in _ENDINGS for name in FOLDER_FILES),
)


def _choose(repo: str, names: list[str], folders: tuple[str, ...]) -> list[str]:
    """The configs and one variant of the weights: repositories hold the same model many times."""
    paths = [PurePosixPath(name) for name in names]
    chosen = []
    for folder in map(PurePosixPath, folders):
        inside = [path.name for path in paths if path.parent == folder]
        if "config.json" in inside and (weights := weight_files(inside, prefer_half=True)):
            chosen += [str(folder / name) for name in ("config.json", *weights)]
    if chosen:
        wanted = FOLDER_FILES if "config.json" in chosen else _SMALL_FILES
        return chosen + [name for name in names if name in wanted]
    files = [name for name in names if name.lower().endswith(SUFFIXES)]
    if len(files) != 1:
        listed = ", ".join(files[:8]) or "it has none"
        raise ModelError(f"{repo}: name one of its model files as {repo}/FILE ({listed})")
    return files


def _cached(repo: str) -> list[str]:
    """The files of the repository's main branch that are in the cache."""
    home = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    if not (home / "refs/main").exists():
        return []
    snapshot = home / "snapshots" / (home / "refs/main").read_text().strip()
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def _fetch(repo: str, name: str, *, offline: bool = False) -> Path:
    return Path(huggingface_hub.hf_hub_download(repo, name, local_files_only=offline))


def _download(repo: str, folders: tuple[str, ...]) -> Path:
    try:
        names, offline = huggingface_hub.list_repo_files(repo), False
    except Exception:  # offline or refused: what was downloaded before still serves
        names, offline = _cached(repo), True
        if not names:
            raise
    chosen = _choose(repo, names, folders)
    # Online, cached files are asked for too, which links them into the newest snapshot.
    paths = [_fetch(repo, name, offline=offline) for name in chosen]
    return paths[0] if len(paths) == 1 else paths[-1].parents[chosen[-1].count("/")]


def locate(source: str, folders: tuple[str, ...] = ()) -> tuple[Path, str | None]:
    """The local path, and the name to show where the path does not tell it."""
    path = Path(source).expanduser()
    if path.exists():
        return path, None
    hub = _HUB_ID.fullmatch(source)
    if not hub or hub["repo"].lower().endswith(SUFFIXES) or Path(path.parts[0]).exists():
        raise ModelError(f"{source}: no such file or folder")
    try:
        if hub["file"]:
            found, *_ = [_fetch(hub["repo"], name) for name in shard_names(hub["file"])]
            for name in shards_of(found):  # an index names more
                _fetch(hub["repo"], str(PurePosixPath(hub["file"]).with_name(name)))
        else:
            found = _download(hub["repo"], folders)
    except ModelError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        cause = one_line(error)
        raise ModelError(
            f"{source}: no such file, and the hub did not supply it ({cause})"
        ) from error
    return found, hub["repo"].partition("/")[2] if found.is_dir() else None


def tokenizer(kind: str) -> Path:
    """From the hub's cache if it is there, so that a start never waits for the network."""
    repo = TOKENIZER_REPOSITORIES[kind]
    try:
        return _fetch(repo, "tokenizer.json", offline="tokenizer.json" in _cached(repo))
    except Exception as error:
        raise ModelError(
            f"the {kind} tokenizer is not in the hub's cache, and {repo} did not supply it "
            f"({one_line(error)}); run `latentd fetch` where there is a network and copy the "
            "cache, or name a tokenizer.json with --tokenizer"
        ) from error
