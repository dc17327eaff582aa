"""Stores jobs in Redis, for any number of replicas."""

from collections.abc import Mapping
from typing import Any

import redis

from server.jobs.records import JobRecord
from server.jobs.store.base import (
    VALUE_TTL_SECONDS,
    JobStore,
    RecordUpdate,
    decode_record,
    encode_record,
)

_DUE_KEY = "latentd:due"  # job ids, sorted by their `due` time
_SIZE_KEY = "latentd:size"
_RECORD_FIELD = "record"
_TIMEOUT_SECONDS = 5


def _job_key(job_id: str) -> str:
    return f"latentd:job:{job_id}"


def _caller_key(caller: str) -> str:
    return f"latentd:caller:{caller}"


def _value_key(key: str) -> str:
    return f"latentd:note:{key}"


class RedisStore(JobStore):
    """Keeps each job in one hash, which holds its record and its files.

    Writes are optimistic transactions that watch that hash, and are retried if it changes.
    """

    ERRORS = (redis.RedisError,)
    SHARED = True

    def __init__(self, url: str) -> None:
        self._redis: Any = redis.Redis.from_url(
            url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
        )

    def read(self, job_id: str) -> JobRecord | None:
        return decode_record(self.read_file(job_id, _RECORD_FIELD))

    def read_file(self, job_id: str, name: str) -> bytes | None:
        data: bytes | None = self._redis.hget(_job_key(job_id), name)
        return data

    def update(
        self, job_id: str, change: RecordUpdate, files: Mapping[str, bytes] = {}
    ) -> JobRecord | None:
        key = _job_key(job_id)

        def attempt(pipe: Any) -> JobRecord | None:
            old = decode_record(pipe.hget(key, _RECORD_FIELD))
            new = change(old)
            if new is None:
                return None
            pipe.multi()
            if new.finished:
                pipe.delete(key)
            pipe.hset(key, mapping={**files, _RECORD_FIELD: encode_record(new)})
            pipe.zadd(_DUE_KEY, {job_id: new.due})
            pipe.zadd(_caller_key(new.caller), {job_id: new.created})
            pipe.incrby(_SIZE_KEY, new.size - (old.size if old else 0))
            return new

        written: JobRecord | None = self._redis.transaction(attempt, key, value_from_callable=True)
        return written

    def delete(self, job_id: str) -> None:
        key = _job_key(job_id)

        def attempt(pipe: Any) -> None:
            old = decode_record(pipe.hget(key, _RECORD_FIELD))
            if old and not old.finished:
                return
            pipe.multi()
            pipe.delete(key)
            pipe.zrem(_DUE_KEY, job_id)
            if old:
                pipe.zrem(_caller_key(old.caller), job_id)
                pipe.decrby(_SIZE_KEY, old.size)

        self._redis.transaction(attempt, key)

    def due(self, now: float, limit: int) -> list[str]:
        job_ids = self._redis.zrangebyscore(_DUE_KEY, "-inf", now, start=0, num=limit)
        return [job_id.decode() for job_id in job_ids]

    def list_by_caller(self, caller: str, start: int, count: int) -> list[JobRecord]:
        pipe = self._redis.pipeline(transaction=False)
        for job_id in self._redis.zrevrange(_caller_key(caller), start, start + count - 1):
            pipe.hget(_job_key(job_id.decode()), _RECORD_FIELD)
        records = map(decode_record, pipe.execute())
        return [record for record in records if record]  # one may have been deleted meanwhile

    def total_size(self) -> int:
        return int(self._redis.get(_SIZE_KEY) or 0)

    def get_value(self, key: str) -> str | None:
        text: bytes | None = self._redis.get(_value_key(key))
        return None if text is None else text.decode()

    def set_value(self, key: str, text: str) -> None:
        self._redis.set(_value_key(key), text, ex=VALUE_TTL_SECONDS)
