"""Waits for a model's files to stop changing, and gets a plan for what they have become."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from pipelines.checkpoints.file_index import SETTLE_SECONDS, fingerprint
from server.pool.tasks import ModelPlan

log = logging.getLogger(__name__)

# Plans a model again from the files that are there now, or raises why they cannot be used.
Replan = Callable[[ModelPlan], Awaitable[ModelPlan]]


async def wait_for_new_plan(
    plan: ModelPlan, replan: Replan, on_unusable: Callable[[], None]
) -> ModelPlan:
    """Return the plan that replaces `plan`, however long that takes.

    If the files stay unchanged and unusable for `hang_seconds`, `plan.problem` says why, and
    `on_unusable` is called after each further try.
    """
    config = plan.worker_configs[0]

    def read_fingerprints() -> list[object]:
        return [fingerprint(path) for path in config.fingerprints]

    previous = None
    changed_at = time.monotonic()
    while True:
        current = await asyncio.to_thread(read_fingerprints)
        if current != previous:
            previous = current
            changed_at = time.monotonic()
            plan.problem = None
        else:
            try:
                return await replan(plan)
            except Exception as error:
                log.debug("The model's new files cannot be used", exc_info=True)
                if time.monotonic() > changed_at + config.hang_seconds:
                    if not plan.problem:
                        log.error("A model's files have changed: %s", error)
                    plan.problem = "the model's files have gone, or are no longer usable"
                    on_unusable()
        await asyncio.sleep(SETTLE_SECONDS)
