"""Stores jobs in a SQLite file, for one machine."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from server.jobs.records import JobRecord
from server.jobs.store.base import (
    VALUE_TTL_SECONDS,
    JobStore,
    RecordUpdate,
    decode_record,
    encode_record,
)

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
    """Keeps jobs in one database file, through one connection that threads take turns on."""

    ERRORS = (sqlite3.OperationalError,)
    SHARED = False

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)  # it holds people's prompts and images
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._lock = threading.RLock()

    def read(self, job_id: str) -> JobRecord | None:
        return decode_record(self._select_one("SELECT record FROM jobs WHERE id = ?", job_id))

    def read_file(self, job_id: str, name: str) -> bytes | None:
        query = "SELECT data FROM files WHERE job = ? AND name = ?"
        data: bytes | None = self._select_one(query, job_id, name)
        return data

    def update(
        self, job_id: str, change: RecordUpdate, files: Mapping[str, bytes] = {}
    ) -> JobRecord | None:
        with self._transaction() as database:
            new = change(self.read(job_id))
            if new is None:
                return None
            row = (job_id, new.caller, new.created, new.due, new.size, encode_record(new))
            database.execute("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)", row)
            if new.finished:
                database.execute("DELETE FROM files WHERE job = ?", [job_id])
            file_rows = [(job_id, name, data) for name, data in files.items()]
            database.executemany("REPLACE INTO files VALUES (?, ?, ?)", file_rows)
            return new

    def delete(self, job_id: str) -> None:
        with self._transaction() as database:
            old = self.read(job_id)
            if old and not old.finished:
                return
            database.execute("DELETE FROM jobs WHERE id = ?", [job_id])
            database.execute("DELETE FROM files WHERE job = ?", [job_id])

    def due(self, now: float, limit: int) -> list[str]:
        return self._select("SELECT id FROM jobs WHERE due <= ? ORDER BY due LIMIT ?", now, limit)

    def list_by_caller(self, caller: str, start: int, count: int) -> list[JobRecord]:
        query = "SELECT record FROM jobs WHERE caller = ? ORDER BY created DESC LIMIT ? OFFSET ?"
        records = map(decode_record, self._select(query, caller, count, start))
        return [record for record in records if record]

    def total_size(self) -> int:
        return int(self._select_one("SELECT total(size) FROM jobs"))

    def get_value(self, key: str) -> str | None:
        query = "SELECT text FROM notes WHERE key = ? AND due > ?"
        text: str | None = self._select_one(query, key, time.time())
        return text

    def set_value(self, key: str, text: str) -> None:
        now = time.time()
        with self._transaction() as database:
            database.execute("DELETE FROM notes WHERE due < ?", [now])
            row = (key, text, now + VALUE_TTL_SECONDS)
            database.execute("REPLACE INTO notes VALUES (?, ?, ?)", row)

    def _select(self, query: str, *values: object) -> list[Any]:
        """Return the first column of each row."""
        with self._lock:
            return [row[0] for row in self._database.execute(query, values)]

    def _select_one(self, query: str, *values: object) -> Any:
        column = self._select(query, *values)
        return column[0] if column else None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database as database:
            # IMMEDIATE takes the write lock now, so no other process changes what is read here.
            database.execute("BEGIN IMMEDIATE")
            yield database
