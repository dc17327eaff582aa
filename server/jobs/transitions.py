"""The changes that a job's record goes through. Each function returns a new record."""

import json
import time

from server.jobs.records import JobRecord
from server.jobs.snapshots import RECORD_BYTES, Fields, Files

_WAITING: Fields = {"state": "queued", "position": None, "started": None, "progress": 0.0}


def lease_fields(owner: str, seconds: float) -> Fields:
    """Return the fields that lease a job to `owner`, or that renew the lease."""
    return {"owner": owner, "due": time.time() + seconds}


def taken_over(record: JobRecord, owner: str, lease_seconds: float) -> JobRecord:
    """Lease a job to a new owner. It counts as a lapse if the last one died while running it."""
    fields = _WAITING | lease_fields(owner, lease_seconds)
    if record.owner and record.state == "running":
        fields["lapses"] = record.lapses + 1
    return record.model_copy(update=fields)


def released(record: JobRecord) -> JobRecord:
    """Give up the lease, so that the next sweep of any replica takes the job."""
    return record.model_copy(update=_WAITING | {"owner": None, "due": 0.0})


def finished(record: JobRecord, fields: Fields, files: Files, ttl: float) -> JobRecord:
    """End a job with `fields`, and keep it and its `files` for `ttl` seconds."""
    now = time.time()
    size = RECORD_BYTES + len(json.dumps(record.settings)) + sum(map(len, files.values()))
    ending = {"finished": now, "due": now + ttl, "size": size, "position": None}
    return record.model_copy(update=fields | ending | {"previews": {}})


def expired(record: JobRecord, ttl: float) -> JobRecord:
    """Drop a finished job's contents. What is left answers 410, not 404, for `ttl` seconds."""
    emptied = finished(record, {"expired": True, "settings": {}}, {}, ttl)
    return emptied.model_copy(update={"size": 0})
