"""Notices when a model's file is written to while this process has it mapped into memory."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pipelines.checkpoints.file_index import files_of
from pipelines.checkpoints.hub import SUFFIXES


class FileWatch:
    """Remembers how some files looked when it was created."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stats = {}
        for path in paths:
            for file in files_of(path):
                if path.is_dir() and not file.name.lower().endswith(SUFFIXES):
                    continue  # only weights are mapped, and a folder may also hold a log
                with suppress(OSError):
                    self._stats[file] = file.stat()

    def overwritten(self) -> bool:
        """Say whether any file has been changed in place.

        One that was deleted, or replaced by a rename, does not count: its mapping stays intact.
        """
        for file, before in self._stats.items():
            with suppress(OSError):
                now = file.stat()
                if now.st_ino != before.st_ino:
                    continue
                if (now.st_mtime, now.st_size) != (before.st_mtime, before.st_size):
                    return True
                if _metadata(now) != _metadata(before):  # which explains a new ctime
                    self._stats[file] = now
                elif now.st_ctime != before.st_ctime:  # `cp -p` sets the mtime back, but not this
                    return True
        return False


def _metadata(stat: os.stat_result) -> tuple[int, ...]:
    """Return what `chmod`, `chown` and `ln` change."""
    return stat.st_mode, stat.st_uid, stat.st_gid, stat.st_nlink
