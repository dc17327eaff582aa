"""Logging, set up alike in the front and in each worker."""

import json
import logging
import os
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime

REQUEST_ID = ContextVar[str | None]("request_id", default=None)


@dataclass(frozen=True)
class Logs:
    level: str = "info"
    as_json: bool = False


class _Json(logging.Formatter):
    """A record's `extra={"fields": ...}` become keys."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source.removesuffix(": ") or None

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": self._source,
            "request_id": REQUEST_ID.get(),
            "message": record.getMessage(),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        } | getattr(record, "fields", {})
        return json.dumps({key: value for key, value in entry.items() if value is not None})


def configure_logging(logs: Logs, source: str = "") -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {source}%(message)s", datefmt="%X")
    if logs.as_json:
        logging.root.handlers[0].setFormatter(_Json(source))
        logging.captureWarnings(True)
        os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for package in ("server", "pipelines", "devices"):
        logging.getLogger(package).setLevel(logs.level.upper())
