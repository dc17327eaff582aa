"""Tells the text encoders and VAEs in a models folder from the models, reading each file once."""

from contextlib import suppress
from functools import lru_cache

from pipelines.checkpoints import detection
from pipelines.checkpoints.checkpoint import Checkpoint
from pipelines.errors import DownloadingError
from pipelines.tasks import NamedFile


@lru_cache(1024)
def open_checkpoint(file: NamedFile) -> Checkpoint | None:
    """Return a file's header, or None if it is unreadable. It must not be downloading."""
    try:
        return Checkpoint.open(file.path)
    except DownloadingError:  # which the cache must not keep
        raise
    except Exception:  # one odd file must not hide the others
        return None


@lru_cache(2**16)
def _holds_only_a_part(file: NamedFile) -> bool:
    checkpoint = open_checkpoint(file)
    if checkpoint is None or checkpoint.header is None:
        return False
    header = checkpoint.header
    with suppress(Exception):
        if not (checkpoint.denoiser() or detection.companion_kind(header)):
            return bool(detection.encoder_architecture(header) or detection.vae(header))
    return False


def is_part(file: NamedFile) -> bool:
    """Say whether a file holds only a text encoder or a VAE."""
    try:
        return _holds_only_a_part(file)
    except DownloadingError:
        return False
