"""Opens the job store that the settings name."""

import os
import sqlite3
from pathlib import Path

from server.config.settings import Settings
from server.errors import StartupError
from server.jobs.store.base import JobStore
from server.jobs.store.sqlite_store import SqliteStore


def open_store(settings: Settings) -> JobStore:
    """Return a Redis store if `redis_url` is set, and otherwise a SQLite file in `state_dir`."""
    if settings.redis_url:
        from server.jobs.store.redis_store import RedisStore

        try:
            return RedisStore(settings.redis_url)
        except ValueError:  # its message may quote the password
            raise StartupError("setting redis_url: write it as redis://host:6379/0") from None
    default_folder = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "latentd"
    folder = (settings.state_dir or default_folder).expanduser()
    # Named by port, so that two servers on a machine do not take over each other's jobs.
    path = folder / f"jobs-{settings.port}.sqlite3"
    try:
        return SqliteStore(path)
    except (OSError, sqlite3.Error) as error:
        raise StartupError(f"cannot keep jobs in {path} ({error}); set --state-dir") from error
