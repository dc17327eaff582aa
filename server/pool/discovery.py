"""Lists the devices from a child process, where a broken driver can crash without harm."""

import asyncio
import logging
import time
from dataclasses import replace

from devices.device import Device, DeviceInventory
from server.config.settings import Settings
from server.errors import StartupError
from server.ipc.child_process import ChildProcess
from server.worker import entrypoints

log = logging.getLogger(__name__)

Answers = dict[str, list[Device] | str]  # by back end: its devices, or why it has none

_RETRY_SECONDS = 5


class NodeMissingError(StartupError):
    """A Ray node that the settings name cannot be reached."""


async def find_devices(settings: Settings | None = None, patience: float = 0) -> DeviceInventory:
    """Return the devices of this machine, and of each Ray node that the settings name.

    A node that has not joined the cluster yet is waited for, for `patience` seconds.
    """
    nodes = settings.nodes if settings else []
    ray_address = settings.ray_address if settings else None
    if nodes and not ray_address:
        raise StartupError(f"a device on the node {nodes[0]!r} needs the setting ray_address")
    deadline = time.monotonic() + patience
    queries = [_wait_for_node(node, ray_address, deadline) for node in ("", *nodes)]
    answers: Answers = {}
    for node_answers in await asyncio.gather(*queries):
        answers |= node_answers
    return DeviceInventory.of(answers)


async def _wait_for_node(node: str, ray_address: str | None, deadline: float) -> Answers:
    while True:
        try:
            return await _query_node(node, ray_address)
        except NodeMissingError as error:
            if time.monotonic() > deadline:
                raise
            log.warning("Waiting: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _query_node(node: str, ray_address: str | None) -> Answers:
    """Query every back end of one machine. Names on a Ray node get the prefix `NODE/`."""
    answers = await _query_backends([], node, ray_address)
    # torch has one slot for an outside device type. If torch_musa took it, Vulkan is asked alone.
    if isinstance(answers["vulkan"], str) and not isinstance(answers["musa"], str):
        answers |= await _query_backends(["vulkan"], node, ray_address)
    if not node:
        return answers
    prefixed: Answers = {}
    for backend, answer in answers.items():
        if not isinstance(answer, str):
            answer = [replace(device, name=f"{node}/{device.name}") for device in answer]
        prefixed[f"{node}/{backend}"] = answer
    return prefixed


async def _query_backends(names: list[str], node: str, ray_address: str | None) -> Answers:
    """Query the named back ends, or all of them. After a crash, a new process asks the rest."""
    child = ChildProcess(entrypoints.report_devices, names, node=node, ray_address=ray_address)
    answers: Answers = {}
    try:
        names = await child.receive() or []
        for name in names:
            answer = await child.receive()
            if answer is None:
                break
            answers[name] = answer
    finally:
        code = await child.end()
    if not names and child.failure:
        raise NodeMissingError(child.failure)
    if not names:
        raise StartupError(f"torch crashed while listing the devices (exit code {code})")
    if len(answers) < len(names):
        crashed, *remaining = names[len(answers) :]
        answers[crashed] = f"its driver crashed (exit code {code})"
        if remaining:
            answers |= await _query_backends(remaining, node, ray_address)
    return answers
