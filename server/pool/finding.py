"""Lists the devices from a child process, where a broken driver can crash without harm."""

from importlib.util import find_spec

from devices.device import Device, Inventory
from server import children
from server.pool.process import Child
from server.settings import StartupError

Answers = dict[str, list[Device] | str]


async def _ask(names: list[str]) -> Answers:
    """No names means all."""
    child, answers = Child(children.report_devices, names), Answers()
    try:
        names = await child.receive() or []
        for name in names:
            if (answer := await child.receive()) is None:
                break
            answers[name] = answer
    finally:
        code = await child.end()
    if not names:
        raise StartupError(f"torch crashed while listing the devices (exit code {code})")
    if left := names[len(answers) :]:
        answers[left[0]] = f"its driver crashed (exit code {code})"
        answers |= await _ask(left[1:]) if left[1:] else {}
    return answers


async def find_devices() -> Inventory:
    answers = await _ask([])
    if find_spec("torch_musa") and find_spec("torchvulkan"):
        answers |= await _ask(["vulkan"])
    return Inventory.of(answers)
