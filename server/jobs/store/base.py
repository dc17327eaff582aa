"""What keeps jobs. Every method blocks, and is atomic across all the replicas."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

from server.jobs.records import JobRecord

Change = Callable[
    [JobRecord | None], JobRecord | None
]  # None in is a new id; None out changes nothing
NOTE_SECONDS = 30 * 24 * 3600


def encoded(record: JobRecord) -> str:
    """pydantic's own JSON refuses a file's name that is not UTF-8."""
    return json.dumps(record.model_dump())


def decoded(text: str | bytes | None) -> JobRecord | None:
    return None if text is None else JobRecord.model_validate(json.loads(text))


class JobStore(ABC):
    ERRORS: ClassVar[tuple[type[Exception], ...]]  # that mean it cannot be reached just now
    SHARED: ClassVar[bool]  # other machines read it, so previews go there too

    @abstractmethod
    def read(self, job: str) -> JobRecord | None: ...

    @abstractmethod
    def file(self, job: str, name: str) -> bytes | None: ...

    @abstractmethod
    def update(self, job: str, change: Change, files: Mapping[str, bytes] = {}) -> JobRecord | None:
        """Returns what was written, if anything. A job that has ended keeps only these files."""

    @abstractmethod
    def delete(self, job: str) -> None:
        """One that has not ended stays: it is a new job, under the id of one that has gone."""

    @abstractmethod
    def due(self, now: float, most: int) -> list[str]: ...

    @abstractmethod
    def owned_by(self, caller: str, start: int, count: int) -> list[JobRecord]:
        """Newest first."""

    @abstractmethod
    def total_size(self) -> int: ...

    @abstractmethod
    def note(self, key: str) -> str | None: ...

    @abstractmethod
    def set_note(self, key: str, text: str) -> None:
        """It is kept for `NOTE_SECONDS`."""
