"""Sets up logging, in the same way for the front and for each worker."""

import json
import logging
import os
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime

REQUEST_ID = ContextVar[str | None]("request_id", default=None)


@dataclass(frozen=True)
class Logs:
    """The logging settings, in a form that can be sent to a worker."""

    level: str = "info"
    as_json: bool = False


class _JsonFormatter(logging.Formatter):
    """Writes each record as one JSON object, adding the keys of its `extra={"fields": ...}`."""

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
            **getattr(record, "fields", {}),
        }
        return json.dumps({key: value for key, value in entry.items() if value is not None})


def configure_logging(logs: Logs, source: str = "") -> None:
    """Log to stderr. `source` is a prefix that names the process, such as "worker 0: "."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {source}%(message)s", datefmt="%X")
    if logs.as_json:
        logging.root.handlers[0].setFormatter(_JsonFormatter(source))
        # Warnings and progress bars would otherwise write lines that are not JSON.
        logging.captureWarnings(True)
        os.environ["TQDM_DISABLE"] = "1"
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for package in ("server", "pipelines", "devices"):
        logging.getLogger(package).setLevel(logs.level.upper())
