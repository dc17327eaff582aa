"""Lists the devices from a child process, where a broken driver can crash without harm."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import partial

from devices.device import Device, DeviceInventory
from server.config.settings import Settings
from server.errors import StartupError
from server.ipc.child_process import ChildProcess
from server.worker import entrypoints

log = logging.getLogger(__name__)
Answers = dict[str, list[Device] | str]


class NodeMissingError(StartupError):
    pass


async def _ask(names: list[str], node: str, ray_address: str | None) -> Answers:
    """No names means all."""
    child, answers = (
        ChildProcess(entrypoints.report_devices, names, node=node, ray_address=ray_address),
        Answers(),
    )
    try:
        names = await child.receive() or []
        for name in names:
            if (answer := await child.receive()) is None:
                break
            answers[name] = answer
    finally:
        code = await child.end()
    if not names and child.failure:
        raise NodeMissingError(child.failure)
    if not names:
        raise StartupError(f"torch crashed while listing the devices (exit code {code})")
    if left := names[len(answers) :]:
        answers[left[0]] = f"its driver crashed (exit code {code})"
        answers |= await _ask(left[1:], node, ray_address) if left[1:] else {}
    return answers


async def _on_one_machine(node: str, ray_address: str | None) -> Answers:
    ask = partial(_ask, node=node, ray_address=ray_address)
    answers = await ask([])
    if isinstance(answers["vulkan"], str) and not isinstance(answers["musa"], str):
        answers |= await ask(["vulkan"])  # torch_musa had its slot
    if not node:
        return answers
    return {
        f"{node}/{name}": found
        if isinstance(found, str)
        else [replace(d, name=f"{node}/{d.name}") for d in found]
        for name, found in answers.items()
    }


async def _when_it_joins(node: str, ray_address: str | None, deadline: float) -> Answers:
    while True:
        try:
            return await _on_one_machine(node, ray_address)
        except NodeMissingError as error:
            if time.monotonic() > deadline:
                raise
            log.warning("Waiting: %s", error)
            await asyncio.sleep(5)


async def find_devices(settings: Settings | None = None, patience: float = 0) -> DeviceInventory:
    """Here, and on each node that the settings name."""
    nodes, address = (settings.nodes, settings.ray_address) if settings else ([], None)
    if nodes and not address:
        raise StartupError(f"a device on the node {nodes[0]!r} needs the setting ray_address")
    found = await asyncio.gather(
        *(_when_it_joins(node, address, time.monotonic() + patience) for node in ("", *nodes))
    )
    return DeviceInventory.of(
        {name: answer for answers in found for name, answer in answers.items()}
    )
