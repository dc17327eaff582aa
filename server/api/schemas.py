"""The replies of the native API."""

from typing import Any

from pydantic import BaseModel, Field

from pipelines.request.params import Body, Upload


class Parameters(Body):
    image: Upload


class ImageReply(BaseModel):
    data: str = Field(description="The file, in base64.")
    seed: int | None
    width: int
    height: int


class Reply(BaseModel):
    images: list[ImageReply]
    settings: dict[str, Any] = Field(description="The request with every default filled in.")
    timings: dict[str, float] = Field(description="Seconds: in all, and the slowest per stage.")
