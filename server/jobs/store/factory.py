"""Chooses the store."""

import os
import sqlite3
from pathlib import Path

from server.config.settings import Settings
from server.errors import StartupError
from server.jobs.store.base import JobStore
from server.jobs.store.sqlite_store import SqliteStore


def open_store(settings: Settings) -> JobStore:
    if settings.redis_url:
        from server.jobs.store.redis_store import RedisStore

        try:
            return RedisStore(settings.redis_url)
        except ValueError:  # its message may quote the password
            raise StartupError("setting redis_url: write it as redis://host:6379/0") from None
    usual = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "latentd"
    # By port, so that two servers on a machine do not take over each other's jobs.
    path = (settings.state_dir or usual).expanduser() / f"jobs-{settings.port}.sqlite3"
    try:
        return SqliteStore(path)
    except (OSError, sqlite3.Error) as error:
        raise StartupError(f"cannot keep jobs in {path} ({error}); set --state-dir") from error
