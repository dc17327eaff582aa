"""Jobs in Redis, for any number of replicas. A job is one hash, of its record and its files."""

from collections.abc import Mapping
from typing import Any

import redis

from server.jobs.records import JobRecord
from server.jobs.store.base import NOTE_SECONDS, Change, JobStore, decoded, encoded

_DUE, _SIZE = "latentd:due", "latentd:size"
_PATIENCE = 5  # seconds


def _job(job: str) -> str:
    return f"latentd:job:{job}"


def _caller(caller: str) -> str:
    return f"latentd:caller:{caller}"


class RedisStore(JobStore):
    ERRORS = (redis.RedisError,)
    SHARED = True

    def __init__(self, url: str) -> None:
        self._redis: Any = redis.Redis.from_url(
            url, socket_timeout=_PATIENCE, socket_connect_timeout=_PATIENCE
        )

    def read(self, job: str) -> JobRecord | None:
        return decoded(self.file(job, "record"))

    def file(self, job: str, name: str) -> bytes | None:
        data: bytes | None = self._redis.hget(_job(job), name)
        return data

    def update(self, job: str, change: Change, files: Mapping[str, bytes] = {}) -> JobRecord | None:
        def attempt(pipe: Any) -> JobRecord | None:
            old = decoded(pipe.hget(_job(job), "record"))
            if new := change(old):
                pipe.multi()
                if new.finished:
                    pipe.delete(_job(job))
                pipe.hset(_job(job), mapping={**files, "record": encoded(new)})
                pipe.zadd(_DUE, {job: new.due}).zadd(_caller(new.caller), {job: new.created})
                pipe.incrby(_SIZE, new.size - (old.size if old else 0))
            return new

        written: JobRecord | None = self._redis.transaction(
            attempt, _job(job), value_from_callable=True
        )
        return written

    def delete(self, job: str) -> None:
        def attempt(pipe: Any) -> None:
            old = decoded(pipe.hget(_job(job), "record"))
            if old and not old.finished:
                return
            pipe.multi()
            pipe.delete(_job(job)).zrem(_DUE, job)
            if old:
                pipe.zrem(_caller(old.caller), job).decrby(_SIZE, old.size)

        self._redis.transaction(attempt, _job(job))

    def due(self, now: float, most: int) -> list[str]:
        return [job.decode() for job in self._redis.zrangebyscore(_DUE, "-inf", now, 0, most)]

    def owned_by(self, caller: str, start: int, count: int) -> list[JobRecord]:
        pipe = self._redis.pipeline(transaction=False)
        for job in self._redis.zrevrange(_caller(caller), start, start + count - 1):
            pipe.hget(_job(job.decode()), "record")
        return list(filter(None, map(decoded, pipe.execute())))

    def total_size(self) -> int:
        return int(self._redis.get(_SIZE) or 0)

    def note(self, key: str) -> str | None:
        text: bytes | None = self._redis.get(f"latentd:note:{key}")
        return None if text is None else text.decode()

    def set_note(self, key: str, text: str) -> None:
        self._redis.set(f"latentd:note:{key}", text, ex=NOTE_SECONDS)
