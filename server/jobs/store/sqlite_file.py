"""A SQLite connection that outlasts a full disk, and the deletion of its file."""

import logging
import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from server.jobs.store.base import StoreFullError

log = logging.getLogger(__name__)
T = TypeVar("T")

# Even a deletion needs room in the write-ahead log. So a spare file holds twice the log's usual
# size, and is given up when the disk is full.
_SPARE_BYTES = 2 * 2**20
_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 256;
"""
_FULL_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)  # a quota gives the second


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


class SqliteFile:
    """One connection to a database file with the given schema. It is not thread-safe."""

    def __init__(self, path: Path, schema: str) -> None:
        self._path = path
        self._schema = schema
        self._wal = self._sibling("-wal")
        self._spare = self._sibling("-spare")
        self._inodes: tuple[int | None, int | None] | None = None  # of the open file and its log
        self._open()
        self._restore_spare()

    def write(self, change: Callable[[], T]) -> T:
        """Run `change` in a transaction. Raise `StoreFullError` if the disk has no room for it."""
        self.reopen_if_deleted()
        with suppress(StoreFullError):
            return self._transact(change)
        self._spare.unlink(missing_ok=True)
        # Otherwise, some builds write zeros over all that is deleted, which needs as much room.
        self.connection.execute("PRAGMA secure_delete = FAST")
        with suppress(sqlite3.OperationalError):
            self.connection.execute("PRAGMA wal_checkpoint(RESTART)")  # so that the log is reused
        return self._transact(change)

    def require_room(self, size: int) -> None:
        """Raise `StoreFullError` unless `size` more bytes fit, without the spare file's room."""
        if self._pragma("freelist_count") * self._pragma("page_size") >= size:
            return
        # New data is first written to the log, and then copied from there.
        if not self._restore_spare() or self._free_bytes() < 2 * size:
            raise StoreFullError

    def reopen_if_deleted(self) -> None:
        """Write the file again if it was deleted, from the copy that this process holds open."""
        inode = _inode(self._path)
        if (inode, _inode(self._wal)) == self._inodes:
            return
        copy = self._sibling("-new")
        must_copy = inode is None and self._inodes is not None
        if must_copy:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._free_bytes() < self._pragma("page_count") * self._pragma("page_size"):
                return  # the open file still works
            copy.unlink(missing_ok=True)
            copy.touch(0o600)
            with closing(sqlite3.connect(copy)) as target:
                self.connection.backup(target)
        self.connection.close()
        if self._inodes and inode != self._inodes[0] and _inode(self._wal) == self._inodes[1]:
            self._wal.unlink(
                missing_ok=True
            )  # it belongs to the old file, and would corrupt another
            self._sibling("-shm").unlink(missing_ok=True)
        self._inodes = None  # so that opening is tried again if it fails
        if must_copy:
            copy.replace(self._path)
        self._open()
        log.warning("%s was deleted or replaced, and is now in use again", self._path)

    def _open(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._path.exists():  # closing any handle on it would drop this process's locks
            self._path.touch(0o600)  # it holds people's prompts and images
        self.connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        try:
            self.connection.executescript(_PRAGMAS + self._schema)
        except sqlite3.OperationalError:  # the disk may be full
            self._spare.unlink(missing_ok=True)
            self.connection.executescript(_PRAGMAS + self._schema)
        self._inodes = (_inode(self._path), _inode(self._wal))

    def _transact(self, change: Callable[[], T]) -> T:
        try:
            with self.connection:
                # IMMEDIATE takes the write lock now, so no other process changes what is read.
                self.connection.execute("BEGIN IMMEDIATE")
                return change()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode in _FULL_CODES:
                raise StoreFullError from error
            raise

    def _restore_spare(self) -> bool:
        """Write the spare file if it is missing and there is room, and say whether it exists."""
        if not self._spare.exists() and self._free_bytes() > _SPARE_BYTES:
            try:
                self._spare.write_bytes(os.urandom(_SPARE_BYTES))  # zeros might be compressed
            except OSError:
                self._spare.unlink(missing_ok=True)
        return self._spare.exists()

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free

    def _pragma(self, name: str) -> int:
        return int(self.connection.execute(f"PRAGMA {name}").fetchone()[0])

    def _sibling(self, suffix: str) -> Path:
        return self._path.with_name(self._path.name + suffix)
