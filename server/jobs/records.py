"""A submitted job, as it is stored. Later releases must read every format that was released."""

from typing import Any, Literal

from pydantic import BaseModel

from pipelines.tasks import Format
from server.requests import State


class ImageInfo(BaseModel):
    seed: int | None
    width: int
    height: int
    format: Format


class PreviewInfo(BaseModel):
    step: int
    steps: int
    width: int
    height: int


class JobRecord(BaseModel):
    """Its files are `request` and `preview.N` until it ends, and then `image.N`."""

    format: Literal[1] = 1
    id: str
    caller: str
    has_key: bool
    digest: str | None = None  # of the request, where it came with an idempotency key
    count: int
    settings: dict[str, Any]
    size: int  # in bytes: the most that it may need, and what it has once it ends

    owner: str | None = None
    due: float  # when the owner's lease ends; once it has ended, when it is to be removed
    lapses: int = 0  # how many owners have died with it

    state: State = "queued"
    expired: bool = False
    created: float
    started: float | None = None
    finished: float | None = None
    position: int | None = None
    progress: float = 0.0
    steps: dict[int, tuple[int, int]] = {}  # by picture: its last step, and of how many
    previews: dict[int, PreviewInfo] = {}

    images: list[ImageInfo] = []
    timings: dict[str, float] = {}
    error: dict[str, Any] | None = None
