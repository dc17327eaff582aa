"""A plan, written as the settings that would give it."""

import json
from collections.abc import Iterator, Sequence

from server.config.placement import EVERY_DEVICE
from server.config.settings import Settings
from server.planning.planner import WorkerPlan


def _table(heading: str, values: dict[str, list[str]]) -> Iterator[str]:
    yield f"[workers.{heading}]"
    encoders = [value[0] for name, value in values.items() if name.startswith("text_encoder")]
    others = {name: value for name, value in values.items() if not name.startswith("text_encoder")}
    for name, listed in ({"text_encoders": encoders} | others).items():
        if listed:
            yield f"{name} = {json.dumps(listed if len(set(listed)) > 1 else listed[0])}"


def as_toml(plans: Sequence[WorkerPlan], settings: Settings) -> str:
    lines = []
    if limits := settings.max_memory.root:
        lines.append("[max_memory]")
        for name in sorted(limits, key=lambda name: name != EVERY_DEVICE):
            lines.append(f"{json.dumps(name)} = {int(limits[name])}")
    for plan in plans:
        if plan.problem:
            lines.append(f"# No worker on {plan.full_name(plan.device.name)}: {plan.problem}")
            continue
        lines += ["[[workers]]", f"device = {json.dumps(plan.full_name(plan.device.name))}"]
        placements = plan.placements.items()
        lines += _table("placement", {k: [d.name for d in seat.devices] for k, seat in placements})
        lines += _table("weights", {k: [seat.residency] for k, seat in placements})
    return "\n".join(lines)
