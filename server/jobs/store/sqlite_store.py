"""Jobs in a SQLite file, for one machine."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from server.jobs.records import JobRecord
from server.jobs.store.base import NOTE_SECONDS, Change, JobStore, decoded, encoded

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS jobs (
    id TEXT PRIMARY KEY, caller TEXT, created REAL, due REAL, size INTEGER, record TEXT);
CREATE INDEX IF NOT EXISTS jobs_by_due ON jobs (due, size);
CREATE INDEX IF NOT EXISTS jobs_by_caller ON jobs (caller, created);
CREATE TABLE IF NOT EXISTS files (job TEXT, name TEXT, data BLOB, PRIMARY KEY (job, name));
CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, text TEXT, due REAL);
"""


class SqliteStore(JobStore):
    ERRORS = (sqlite3.OperationalError,)
    SHARED = False

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)  # it holds people's prompts and pictures
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._turn = threading.RLock()

    def _column(self, query: str, *values: object) -> list[Any]:
        with self._turn:
            return [row[0] for row in self._database.execute(query, values)]

    def _one(self, query: str, *values: object) -> Any:
        return next(iter(self._column(query, *values)), None)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._turn, self._database as database:
            database.execute("BEGIN IMMEDIATE")
            yield database

    def read(self, job: str) -> JobRecord | None:
        return decoded(self._one("SELECT record FROM jobs WHERE id = ?", job))

    def file(self, job: str, name: str) -> bytes | None:
        data: bytes | None = self._one(
            "SELECT data FROM files WHERE job = ? AND name = ?", job, name
        )
        return data

    def update(self, job: str, change: Change, files: Mapping[str, bytes] = {}) -> JobRecord | None:
        with self._writing() as database:
            if new := change(self.read(job)):
                row = job, new.caller, new.created, new.due, new.size, encoded(new)
                database.execute("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)", row)
                if new.finished:
                    database.execute("DELETE FROM files WHERE job = ?", [job])
                rows = [(job, name, data) for name, data in files.items()]
                database.executemany("REPLACE INTO files VALUES (?, ?, ?)", rows)
            return new

    def delete(self, job: str) -> None:
        with self._writing() as database:
            if (old := self.read(job)) and not old.finished:
                return
            database.execute("DELETE FROM jobs WHERE id = ?", [job])
            database.execute("DELETE FROM files WHERE job = ?", [job])

    def due(self, now: float, most: int) -> list[str]:
        return self._column("SELECT id FROM jobs WHERE due <= ? ORDER BY due LIMIT ?", now, most)

    def owned_by(self, caller: str, start: int, count: int) -> list[JobRecord]:
        query = "SELECT record FROM jobs WHERE caller = ? ORDER BY created DESC LIMIT ? OFFSET ?"
        return list(filter(None, map(decoded, self._column(query, caller, count, start))))

    def total_size(self) -> int:
        return int(self._one("SELECT total(size) FROM jobs"))

    def note(self, key: str) -> str | None:
        text: str | None = self._one(
            "SELECT text FROM notes WHERE key = ? AND due > ?", key, time.time()
        )
        return text

    def set_note(self, key: str, text: str) -> None:
        with self._writing() as database:
            database.execute("DELETE FROM notes WHERE due < ?", [now := time.time()])
            database.execute("REPLACE INTO notes VALUES (?, ?, ?)", (key, text, now + NOTE_SECONDS))
