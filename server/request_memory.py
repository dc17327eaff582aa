"""Measures the memory that a request's tasks hold, and lets uploads be decoded only in turn.

A file of a few kilobytes can decode to hundreds of megabytes. Requests with uploads therefore
share one thread, and those without never wait for it.
"""

import asyncio
import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from pipelines.request.field_types import Body
from pipelines.tasks import Task

T = TypeVar("T")

_UPLOAD_THREAD = ThreadPoolExecutor(1, "uploads")
_IMAGE_KEYS = ("image", "input_image")  # in fields that are validated only on admission


def task_bytes(tasks: Iterable[Task]) -> int:
    """Return the size of the pixels and text in some tasks. What they share counts once."""
    sizes = {}
    for value in _nested_values(tasks):
        if isinstance(value, np.ndarray):
            sizes[id(value)] = value.nbytes
        elif isinstance(value, str):
            sizes[id(value)] = len(value)
    return sum(sizes.values())


async def in_upload_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function as `asyncio.to_thread` does, but after all earlier calls have ended."""
    call = partial(contextvars.copy_context().run, function, *arguments)
    return await asyncio.get_running_loop().run_in_executor(_UPLOAD_THREAD, call)


async def in_admission_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a thread: the one for uploads, if it is given a body that has some."""
    bodies = [each for each in arguments if isinstance(each, Body)]
    if any(map(_is_upload, _nested_values(bodies))):
        return await in_upload_thread(function, *arguments)
    return await asyncio.to_thread(function, *arguments)


def _is_upload(value: object) -> bool:
    if isinstance(value, dict):
        return any(value.get(key) for key in _IMAGE_KEYS)
    return isinstance(value, bytes) and len(value) > 0


def _nested_values(roots: Iterable[object]) -> Iterator[object]:
    """Yield some values, and every value inside them."""
    pending = list(roots)
    while pending:
        value = pending.pop()
        yield value
        if isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            pending += vars(value).values()
