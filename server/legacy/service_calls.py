"""Release 1's functions that have become methods of the service."""

from typing import Any

from pipelines.request.params import MediaRequest
from pipelines.tasks import Format
from server.jobs.service import JobService
from server.requests import ResolvedRequest


async def admit(service: JobService, body: MediaRequest, file_format: Format) -> ResolvedRequest:
    """Call `GenerationService.resolve`."""
    return await service.resolve(body, file_format)


async def readmit(service: JobService, stored: dict[str, Any]) -> ResolvedRequest:
    """Call `JobService.resolve_stored`."""
    return await service.resolve_stored(stored)
